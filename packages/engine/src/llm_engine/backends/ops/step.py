"""The ops that begin and end a step, on the device, so that the host can run ahead."""

from collections.abc import Iterator

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.ops.drafts import append
from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import op


@op
def prepare(backend: object, batch: Batch, state: SlotState) -> None:
    """Fills in the batch from the sequences' tokens."""
    for (slot, rows), reach in zip(entries_of(batch), batch.ends.tolist(), strict=False):
        end = int(state.computed[slot]) + reach
        begin = end - (rows.stop - rows.start)
        batch.positions[rows] = torch.arange(begin, end)
        batch.token_ids[rows] = state.tokens[slot, begin:end]
        batch.token_slots[rows] = slot
    batch.last_rows.copy_(batch.starts[1:] - 1)


@op
def commit(
    backend: object, chosen: Tensor, batch: Batch, sequences: int, state: SlotState
) -> Tensor:
    """Ends the step: keeps each sequence's drafts while they equal `chosen`, and one token more.

    A token of -1 is stored as 0, since the next step may already be queued. A sequence's place in
    `last_rows` gets the last of its rows that was kept. Returns int32 [sequences, 3]: the drafts
    that each had, those that it kept, and their grade.
    """
    outcomes = []
    for row, slot in enumerate(batch.slots[:sequences].tolist()):
        length = int(state.computed[slot] + batch.ends[row])
        drafted, first, kept = int(state.drafted[slot]), int(state.draft_entries[slot]), 0
        entries = [row, *range(first, first + drafted)]
        while kept < drafted and chosen[entries[kept]] == state.tokens[slot, length + kept]:
            kept += 1
        if length >= state.lengths[slot]:
            state.tokens[slot, length + kept] = chosen[entries[kept]].clamp(min=0)
            state.lengths[slot] = length + kept + 1
        state.computed[slot], state.drafted[slot] = length + kept, 0
        batch.last_rows[row] = batch.last_rows[entries[kept]]
        outcomes.append([drafted, kept, int(state.grades[slot])])
    return torch.tensor(outcomes, dtype=torch.int32, device=chosen.device)


def entries_of(batch: Batch) -> Iterator[tuple[int, slice]]:
    """Yields the slot and the rows of each entry that is not spare."""
    starts = batch.starts.tolist()
    entries = zip(batch.slots.tolist(), map(slice, starts, starts[1:]), strict=True)
    return ((slot, rows) for slot, rows in entries if rows.stop > rows.start)


@prepare.example
def _(given: ExampleInputs) -> list[Tensor]:
    batch = given.batch()
    filled = [batch.token_ids, batch.positions, batch.token_slots]
    for tensor in (*filled, batch.last_rows):
        tensor.fill_(9)
    prepare.bind(given.backend)(batch, given.state())
    return [*filled, given.read(batch.last_rows) - given.read(batch.starts)[:-1]]


@commit.example
def _(given: ExampleInputs) -> list[Tensor]:
    batch, state, count = given.batch(has_room=True), given.state(has_drafts=True), len(given.slots)
    append.bind(given.backend)(batch, sum(each.new for each in given.sequences), count, state)
    runs = [
        given.tokens[slot, each.length :][: each.drafts + 1].tolist()
        for slot, each in zip(given.slots, given.sequences, strict=True)
    ]
    for run in runs:
        run[2:] = [9] * len(run[2:])  # so a third draft is rejected
    chosen = given.ints([run[0] for run in runs] + [token for run in runs for token in run[1:]])
    counts = commit.bind(given.backend)(chosen, batch, count, state)
    return [counts, *given.of_slots(state.tokens, state.lengths, state.computed, state.drafted)]
