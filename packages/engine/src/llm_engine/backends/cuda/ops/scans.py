"""The Triton kernel that plans a step's scans."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.cuda.kernels import EXACT
from llm_engine.backends.cuda.kernels.walk import Values
from llm_engine.backends.ops import scans as ops
from llm_engine.backends.states import FIRST_CHECKPOINT, LANES, RESUMED

_TILE = 128  # an entry for each thread, so only the one that reads a slot's `scanned` writes it
_LANES, _RESUMED, _FIRST_CHECKPOINT = map(tl.constexpr, (LANES, RESUMED, FIRST_CHECKPOINT))


@ops.plan_scans.register("cuda")
def plan_scans(
    backend: CudaBackend,
    batch: Batch,
    state: SlotState,
    scanned: Tensor,
    stops: Tensor,
    scans: Tensor,
) -> None:
    _plan_scans[(triton.cdiv(len(batch.slots), _TILE),)](
        *(scans, scanned, stops, batch.slots, batch.starts, batch.ends),
        *(state.computed, state.drafted, state.draft_entries, len(batch.slots), _TILE),
        num_warps=_TILE // 32,
        **EXACT,
    )


@triton.jit(do_not_specialize=["entries"])
def _plan_scans(
    scans: tl.tensor,
    scanned: tl.tensor,
    stops: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    computed: tl.tensor,
    drafted: tl.tensor,
    draft_entries: tl.tensor,
    entries: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    entry = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = entry < entries
    row = tl.load(starts + entry, inside, 0)
    count = tl.load(starts + entry + 1, inside, 0) - row
    is_own = (count > 0) & (count == tl.load(ends + entry, inside, 0))
    slot = tl.load(slots + entry, is_own, 0)
    before, done = tl.load(scanned + slot, is_own, 0), tl.load(computed + slot, is_own, 0)
    live, after, drafts = slot * _LANES, done + count, tl.load(drafted + slot, is_own, 0)
    resumes = before == tl.load(stops + live + _RESUMED, is_own, 0)
    source = tl.where(before == 0, -1, tl.where(resumes, live + _RESUMED, live))
    draft_row = tl.load(starts + tl.load(draft_entries + slot, drafts > 0, 0), drafts > 0, 0)
    # In the order of `Scan`.
    columns: "Values" = live, source, done - before, row, count, draft_row, drafts
    for lane in tl.static_range(_FIRST_CHECKPOINT, _LANES):
        stop = tl.load(stops + live + lane, is_own, 0)
        columns += (tl.where((before < stop) & (stop <= after), stop - before, 0),)
    for i in tl.static_range(len(columns)):
        tl.store(scans + entry * len(columns) + i, tl.where(is_own, columns[i], 0), inside)
    tl.store(scanned + slot, after, is_own)
