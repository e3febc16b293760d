"""Ending a step: the drafts that match are kept, and the sequences advance."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cuda.kernels import EXACT


def commit(out: Tensor, chosen: Tensor, batch: Batch, state: SlotState) -> None:
    _commit[(len(out),)](
        out,
        chosen,
        batch.slots,
        batch.ends,
        batch.last_rows,
        state.tokens,
        state.lengths,
        state.computed,
        state.drafted,
        state.grades,
        state.draft_entries,
        state.tokens.stride(0),
        num_warps=1,
        **EXACT,
    )


@triton.jit
def _commit(
    out: tl.tensor,
    chosen: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    last_rows: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    computed: tl.tensor,
    drafted: tl.tensor,
    grades: tl.tensor,
    draft_entries: tl.tensor,
    tokens_stride: tl.tensor,
) -> None:
    sequence = tl.program_id(0)
    slot = tl.load(slots + sequence)
    length, known = tl.load(computed + slot) + tl.load(ends + sequence), tl.load(lengths + slot)
    count, first = tl.load(drafted + slot), tl.load(draft_entries + slot)
    after = tokens + slot.to(tl.int64) * tokens_stride + length
    entry, kept = sequence, tl.full((), 0, tl.int32)
    while (kept < count) & (tl.load(chosen + entry) == tl.load(after + kept, kept < count, 0)):
        entry, kept = first + kept, kept + 1
    last_row = tl.load(last_rows + entry)
    tl.debug_barrier()  # every thread has read the old values
    tl.store(after + kept, tl.maximum(tl.load(chosen + entry), 0), length >= known)
    tl.store(lengths + slot, length + kept + 1, length >= known)
    tl.store(computed + slot, length + kept)
    tl.store(drafted + slot, 0)
    tl.store(last_rows + sequence, last_row)
    tl.store(out + 3 * sequence, count)
    tl.store(out + 3 * sequence + 1, kept)
    tl.store(out + 3 * sequence + 2, tl.load(grades + slot))
