"""What the ops with a recurrent state share: the step's plan, and the walk over its tokens."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.ops.drafts import append
from llm_engine.backends.ops.examples import SEQUENCES, ExampleInputs
from llm_engine.backends.ops.registry import op
from llm_engine.backends.states import (
    FIRST_CHECKPOINT,
    GRAIN,
    LANES,
    RESUMED,
    SCAN_COLUMNS,
    LayerState,
    Scan,
    StateShape,
)


@op
def plan_scans(
    backend: object, batch: Batch, state: SlotState, scanned: Tensor, stops: Tensor, scans: Tensor
) -> None:
    """Fills a row of `scans` for each of the batch's entries, and advances `scanned`.

    `scanned` is int32 [slots]: the tokens that each stored state has taken. `stops` is int32
    [slots, LANES]: the position of the checkpoint in each lane, or 0.
    """
    starts = batch.starts.tolist()
    for entry, (slot, end) in enumerate(torch.stack([batch.slots, batch.ends], 1).tolist()):
        row, count, live = starts[entry], starts[entry + 1] - starts[entry], slot * LANES
        scans[entry] = 0
        if count <= 0 or count != end:  # a draft ends further on than its one token
            continue
        before, computed, own = int(scanned[slot]), int(state.computed[slot]), stops[slot].tolist()
        scanned[slot] = after = computed + count
        source = -1 if before == 0 else live + RESUMED if before == own[RESUMED] else live
        drafts = int(state.drafted[slot])
        draft_row = starts[int(state.draft_entries[slot])] if drafts else 0
        turns = [stop - before if before < stop <= after else 0 for stop in own[FIRST_CHECKPOINT:]]
        columns = [live, source, computed - before, row, count, draft_row, drafts, *turns]
        scans[entry] = scans.new_tensor(columns)


def scan_tokens(
    state: LayerState,
    batch: Batch,
    shape: Sequence[int],
    inputs: Tensor,
    update: Callable[[Tensor, Tensor], Tensor],
    output: Callable[[Tensor, Tensor, int], Tensor],
    width: int,
) -> Tensor:
    """The reference of every scan, as `backends.states` describes it. Returns [tokens, width].

    `update` takes a state of that `shape` and a row of `inputs` to the next state. `output` makes
    a token's result from the states before and after it, and its row's number.
    """
    out, zeros, logged = inputs.new_zeros(len(inputs), width), inputs.new_zeros(shape), inputs[0]
    memory, page = state.memory.view(-1), state.memory.shape[1]

    def places(row: int, offset: int, like: Tensor) -> Tensor:
        floats = torch.arange(offset, offset + like.numel(), device=memory.device)
        return (state.pages[row, floats // page].long() * page + floats % page).view(like.shape)

    for columns in state.scans[: len(batch.slots)].tolist():
        live, source, replayed, first, count, draft_row, drafts = columns[: Scan.STOPS]
        if not count:
            continue
        logs = range(max(replayed, drafts))
        log = [places(live, state.log_offset + i * state.log_stride, logged) for i in logs]
        now = zeros if source < 0 else memory[places(source, state.offset, zeros)]
        for taken, row in enumerate([-1] * replayed + list(range(first, first + count)), 1):
            before, now = now, update(now, memory[log[taken - 1]] if row < 0 else inputs[row])
            if row >= 0:
                out[row] = output(before, now, row).flatten()
            for lane, turn in enumerate(columns[Scan.STOPS :], FIRST_CHECKPOINT):
                if turn == taken:
                    memory[places(live + lane, state.offset, now)] = now
        memory[places(live, state.offset, now)] = now
        for i, row in enumerate(range(draft_row, draft_row + drafts)):
            before, now = now, update(now, inputs[row])
            out[row], memory[log[i]] = output(before, now, row).flatten(), inputs[row]
    return out


# Of each example sequence in three steps: the position at which its own rows end, and its drafts.
# The next step accepts them all but one. The third resumes from a checkpoint, which the second
# writes: during the replay, among its own rows, and after the last of them.
_STEPS = (((3, 3), (6, 1), (6, 0)), ((2, 0), (7, 0), (8, 0)), ((1, 2), (3, 2), (4, 1)))
_CHECKPOINTS = 4, 5, 3
_LONGEST_DRAFT, _TOKENS = 3, 9


def example_scans(
    given: ExampleInputs,
    shape: StateShape,
    widths: Sequence[int],
    call: Callable[..., Tensor],
    *rest: object,
) -> list[Tensor]:
    """Runs a scan op for three steps.

    `call` takes inputs of these widths, a batch, a state and the `rest`.
    """
    size, stride = (-(-floats // GRAIN) * GRAIN for floats in shape)
    page, rows = 3 * GRAIN, len(SEQUENCES) * LANES
    count = rows * -(-(GRAIN + size + _LONGEST_DRAFT * stride) // page)
    memory = given.put(torch.full((count, page), torch.nan))  # so that a stray read shows
    pages = given.put(given.random(count).argsort(stable=True).int().view(rows, -1))
    values = [given.random(len(SEQUENCES), _TOKENS, width) for width in widths]
    results = []
    for step in range(3):
        own, drafted, scans = _example_step(given.slots, step)
        slots, positions = zip(*itertools.chain(*own, *drafted), strict=True)
        inputs = [given.put(x[slots, positions], given.backend.activation_dtype) for x in values]
        state = LayerState(memory, pages, given.ints(scans), GRAIN, GRAIN + size, stride)
        out = given.read(call(*inputs, given.batch(), state, *rest))
        results.append(out[torch.tensor(slots).argsort(stable=True)])
        for live in range(0, rows, LANES) if step == 1 else ():
            pages[live + RESUMED] = pages[live + FIRST_CHECKPOINT + live // LANES]
    return results


def _example_step(
    slots: list[int], step: int
) -> tuple[list[list[tuple[int, int]]], list[list[tuple[int, int]]], list[list[int]]]:
    """The slot and position of the sequences' own rows and of their drafts, and their scans."""
    own: list[list[tuple[int, int]]] = []
    drafted, scans = [], []
    for slot in slots:
        (end, drafts), (last_end, last_drafts) = _STEPS[slot][step], _STEPS[slot][step - 1]
        live, stop, turns = slot * LANES, _CHECKPOINTS[slot], [0] * (LANES - FIRST_CHECKPOINT)
        begin = (0, last_end + max(last_drafts - 1, 0), stop)[step]
        source, replayed = ((-1, 0), (live, begin - last_end), (live + RESUMED, 0))[step]
        turns[slot] = stop - last_end if step == 1 else 0
        scans.append([live, source, replayed, sum(map(len, own)), end - begin, 0, drafts, *turns])
        own.append([(slot, position) for position in range(begin, end)])
        drafted.append([(slot, position) for position in range(end, end + drafts)])
    for number, columns in enumerate(scans):
        columns[Scan.DRAFT_ROW] = sum(map(len, own + drafted[:number]))
    return own, drafted, scans


@plan_scans.example
def _(given: ExampleInputs) -> list[Tensor]:
    batch, state, count = given.batch(has_room=True), given.state(has_drafts=True), len(given.slots)
    append.bind(given.backend)(batch, sum(each.new for each in given.sequences), count, state)
    scanned = given.ints([15, 0, 3])
    stops = given.ints([[0, 8, 16, 15, 18, 19], [0, 0, 4, 0, 0, 6], [0, 3, 0, 0, 0, 0]])
    scans = given.ints([[9] * SCAN_COLUMNS] * len(batch.slots))
    plan_scans.bind(given.backend)(batch, state, scanned, stops, scans)
    found, starts = given.read(scans), given.read(batch.starts)
    assert not found[count:, Scan.COUNT].any()
    own, firsts = found[:count], starts[given.read(state.draft_entries)[given.slots]]
    own[:, Scan.ROW] -= starts[:count]
    own[:, Scan.DRAFT_ROW] -= firsts * (own[:, Scan.DRAFTS] > 0)
    return [own, *given.of_slots(scanned)]
