"""The ops of speculation, which are methods of `Backend.drafting`.

A draft is written after its sequence's tokens, and counted in `state.drafted`. `slots` and `ends`
are as in a `Batch`.
"""

import math

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.noise import exponential_noise
from llm_engine.backends.ops.examples import VOCAB, ExampleInputs
from llm_engine.backends.ops.registry import op
from llm_engine.backends.ops.sampling import choices, draw, weights_of

# A match's grade is the number of bits in its length, up to this. No match has the grade 0.
BEST_MATCH = 5
# Added to a position, these give the ratio rule noise that the draft's own draw did not use.
COIN_NOISE, RESIDUAL_NOISE = 2**32, 2**33


@op(owner="drafting")
def match(
    drafting: object, slots: Tensor, widths: Tensor, least: int, most: int, state: SlotState
) -> None:
    """Drafts what followed the last `least` to `most` tokens when they came before.

    The longest match wins, and then the latest. `widths[i, grade]` is the draft's length; one that
    runs into the sequence's end goes on in a loop. A row of zeros is skipped.
    """
    for slot, by_grade in zip(slots.tolist(), widths.tolist(), strict=True):
        if not any(by_grade):
            continue
        history = state.tokens[slot, : int(state.lengths[slot])].tolist()
        matches = (
            (size, end)
            for size in range(most, least - 1, -1)
            for end in range(len(history) - 1, size - 1, -1)
            if history[end - size : end] == history[-size:]
        )
        size, end = next(matches, (0, 0))
        state.grades[slot] = grade = min(size.bit_length(), BEST_MATCH)
        state.drafted[slot] = width = by_grade[grade] if size else 0
        for i in range(width):
            state.tokens[slot, len(history) + i] = state.tokens[slot, end + i]


@op(owner="drafting")
def propose(
    drafting: object, chosen: Tensor, slots: Tensor, ends: Tensor, state: SlotState
) -> None:
    """Adds a token from `sample` to each draft. After a -1, a draft grows no more."""
    for row, slot, position in choices(slots, ends, state):
        if chosen[row] >= 0 and position == state.lengths[slot] + state.drafted[slot]:
            state.tokens[slot, position] = chosen[row]
            state.drafted[slot] += 1


@op(owner="drafting")
def append(drafting: object, batch: Batch, tokens: int, sequences: int, state: SlotState) -> None:
    """Gives each draft token an entry and a `token_id`, after the host's tokens and sequences.

    `batch` has room for the most that there may be. What is left of that becomes spare.
    """
    entry = sequences
    for slot in batch.slots[:sequences].tolist():
        state.draft_entries[slot] = entry
        for i in range(int(state.drafted[slot])):
            batch.token_ids[tokens] = state.tokens[slot, state.lengths[slot] + i]
            batch.slots[entry], batch.ends[entry] = slot, i + 2
            entry, tokens = entry + 1, tokens + 1
            batch.starts[entry] = tokens
    batch.slots[entry:], batch.ends[entry:], batch.starts[entry + 1 :] = 0, 0, tokens
    batch.token_slots[tokens:] = -1
    batch.sizes[0], batch.sizes[1] = tokens, entry


@op(owner="drafting")
def successors(drafting: object, batch: Batch, state: SlotState) -> Tensor:
    """Returns the token after each of the batch's; 0 for a spare one."""
    used = batch.token_slots >= 0
    return state.tokens[batch.token_slots * used, (batch.positions + 1) * used] * used


@op(owner="drafting")
def spread(drafting: object, logits: Tensor, columns: Tensor) -> Tensor:
    """Returns logits[:, columns], with minus infinity for a column of -1."""
    return logits[:, columns].where(columns >= 0, -torch.inf)


@op(owner="drafting")
def weigh(
    drafting: object, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState
) -> Tensor:
    """Returns the fp32 probabilities that `sample` draws from; zeros where it draws nothing."""
    out = torch.zeros_like(logits)
    for row, slot, position in choices(slots, ends, state):
        if (weights := weights_of(logits[row], state, slot, position)) is not None:
            out[row] = weights / weights.sum()
    return out


@op(owner="drafting")
def settle(
    drafting: object,
    chosen: Tensor,
    p: Tensor,
    q: Tensor,
    q_rows: Tensor,
    batch: Batch,
    state: SlotState,
) -> None:
    """Changes `chosen` by the ratio rule, for each entry that a draft token x follows.

    It becomes x with probability p(x) / q(x), and otherwise a draw from max(p - q, 0). `p` has a
    row for each entry. A slot's drafts came from the rows of `q` from `q_rows[slot]` on.
    """
    for row, slot, position in choices(batch.slots, batch.ends, state):
        depth, seed = position - int(state.lengths[slot]), int(state.seed[slot])
        if depth >= state.drafted[slot] or chosen[row] < 0:
            continue
        ours, theirs, token = p[row], q[q_rows[slot] + depth], state.tokens[slot, position]
        coin = math.exp(-exponential_noise(seed, position + COIN_NOISE, 1)[0])
        if coin * theirs[token] < ours[token]:
            chosen[row] = token
        elif (residual := (ours - theirs).clamp(min=0)).any():
            chosen[row] = draw(residual, seed, position + RESIDUAL_NOISE)


@match.example
def _(given: ExampleInputs) -> list[Tensor]:
    widths, state = given.ints([0, 1, 2, 3, 4, 5] for _ in given.slots), given.state()
    match.bind(given.backend)(given.ints(given.slots), widths, 1, 8, state)
    return given.of_slots(state.tokens, state.drafted, state.grades)


@propose.example
def _(given: ExampleInputs) -> list[Tensor]:
    chosen, batch = given.ints([11, -1, 13][slot] for slot in given.slots), given.batch()
    propose.bind(given.backend)(chosen, batch.slots, batch.ends, state := given.state())
    return given.of_slots(state.tokens, state.drafted)


@append.example
def _(given: ExampleInputs) -> list[Tensor]:
    batch, count = given.batch(has_room=True), len(given.slots)
    tokens = sum(each.new for each in given.sequences)
    append.bind(given.backend)(batch, tokens, count, given.state(has_drafts=True))
    counts = given.read(batch.starts).diff()
    return [batch.token_ids[tokens:], batch.slots[count:], batch.ends[count:], counts[count:]]


@successors.example
def _(given: ExampleInputs) -> list[Tensor]:
    return [successors.bind(given.backend)(given.batch(), given.state())]


@spread.example
def _(given: ExampleInputs) -> list[Tensor]:
    return [spread.bind(given.backend)(given.per_sequence(21), given.ints([-1, 20, 0, 3] * 9))]


@weigh.example
def _(given: ExampleInputs) -> list[Tensor]:
    batch, logits = given.batch(), given.per_sequence(VOCAB)
    return [weigh.bind(given.backend)(logits, batch.slots, batch.ends, given.state())]


@settle.example
def _(given: ExampleInputs) -> list[Tensor]:
    p, q = (given.random(3, VOCAB).softmax(1) for _ in "pq")
    q[0], q[2, :4] = 1e-9, 1e9  # the first draft is sure to be accepted, and the last not to be
    chosen, state = given.ints([0] * len(given.slots)), given.state(has_drafts=True)
    distributions = given.put(p[given.slots]), given.put(q), given.ints(range(3))
    settle.bind(given.backend)(chosen, *distributions, given.batch(), state)
    return [chosen]
