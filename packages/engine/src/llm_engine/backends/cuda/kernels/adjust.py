"""What changes logits before the draw: a grammar's mask, the bias and the penalties."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import SlotState
from llm_engine.backends.cuda.kernels import EXACT

_TILE = 2048


def restrict(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    vocab = logits.shape[1]
    _restrict[(len(rows), triton.cdiv(vocab, _TILE))](
        logits, rows, allowed, vocab, logits.stride(0), allowed.stride(0), _TILE, **EXACT
    )


@triton.jit
def _restrict(
    logits: tl.tensor,
    rows: tl.tensor,
    allowed: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    word = tl.load(allowed + tl.program_id(0) * WORDS + token // 32, token < VOCAB, -1)
    at = logits + tl.load(rows + tl.program_id(0)).to(tl.int64) * STRIDE + token
    kept = tl.load(at, token < VOCAB).to(tl.float32)
    tl.store(at, tl.where((word >> (token % 32) & 1) != 0, kept, float("-inf")), token < VOCAB)


def adjust(
    scores: Tensor, adjusted: Tensor, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState
) -> None:
    """Write the scores of the rows that differ from their logits, and flag them in `adjusted`."""
    _adjust[(len(slots),)](
        scores,
        adjusted,
        logits,
        slots,
        ends,
        state.tokens,
        state.computed,
        state.prompt_lengths,
        state.min_lengths,
        state.repetition_penalty,
        state.frequency_penalty,
        state.presence_penalty,
        state.stop_ids,
        state.bias_ids,
        state.bias_values,
        state.tokens.stride(0),
        logits.shape[1],
        logits.stride(0),
        scores.stride(0),
        state.stop_ids.shape[1],
        state.bias_ids.shape[1],
        _TILE,
        num_warps=8,
        **EXACT,
    )


@triton.jit
def _adjust(
    scores: tl.tensor,
    adjusted: tl.tensor,
    logits: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    computed: tl.tensor,
    prompt_lengths: tl.tensor,
    min_lengths: tl.tensor,
    repetition_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    presence_penalty: tl.tensor,
    stop_ids: tl.tensor,
    bias_ids: tl.tensor,
    bias_values: tl.tensor,
    tokens_stride: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    SCORES_STRIDE: tl.constexpr,
    STOPS: tl.constexpr,
    BIASES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tl.static_assert(STOPS <= TILE and BIASES <= TILE)
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    slot = tl.load(slots + row).to(tl.int64)
    length = tl.load(computed + slot) + tl.load(ends + row)
    repetition = tl.load(repetition_penalty + slot)
    frequency, presence = tl.load(frequency_penalty + slot), tl.load(presence_penalty + slot)
    too_short = length < tl.load(min_lengths + slot)
    penalized = (repetition != 1) | (frequency != 0) | (presence != 0)
    needed = penalized | too_short | (tl.load(bias_ids + slot * BIASES) >= 0)
    needed &= tl.load(ends + row) != 0
    tl.store(adjusted + row, needed.to(tl.int32))
    if not needed:
        return
    scores += row * SCORES_STRIDE
    logits += row * STRIDE

    # First the row holds marks: 0.5 for a token of the history, and 1 for each time in the output.
    # The barriers order this program's own writes, which different threads make.
    for base in range(0, VOCAB, TILE):
        tl.store(scores + base + lanes, 0.0, base + lanes < VOCAB)
    tl.debug_barrier()
    history = tokens + slot * tokens_stride
    for base in range(0, length, TILE):
        known = base + lanes < length
        tl.store(scores + tl.load(history + base + lanes, known, 0), 0.5, known)
    tl.debug_barrier()
    for base in range(tl.load(prompt_lengths + slot), length, TILE):
        known = base + lanes < length
        tl.atomic_add(scores + tl.load(history + base + lanes, known, 0), 1.0, known, "relaxed")
    tl.debug_barrier()

    ids = tl.load(bias_ids + slot * BIASES + lanes, lanes < BIASES, -1)
    biased = tl.load(logits + ids, ids >= 0, 0.0).to(tl.float32)
    biased += tl.load(bias_values + slot * BIASES + lanes, ids >= 0, 0.0)
    biased = _penalize(
        biased, tl.load(scores + ids, ids >= 0, 0.0), repetition, frequency, presence
    )
    tl.debug_barrier()
    for base in range(0, VOCAB, TILE):
        token = base + lanes
        plain = tl.load(logits + token, token < VOCAB, 0.0).to(tl.float32)
        marks = tl.load(scores + token, token < VOCAB, 0.0)
        tl.store(
            scores + token, _penalize(plain, marks, repetition, frequency, presence), token < VOCAB
        )
    tl.debug_barrier()
    tl.store(scores + ids, biased, ids >= 0)
    tl.debug_barrier()
    stops = tl.load(stop_ids + slot * STOPS + lanes, too_short & (lanes < STOPS), -1)
    tl.store(scores + stops, float("-inf"), stops >= 0)


@triton.jit
def _penalize(
    x: tl.tensor, marks: tl.tensor, repetition: tl.tensor, frequency: tl.tensor, presence: tl.tensor
) -> tl.tensor:
    x = tl.where(marks > 0, tl.where(x > 0, x / repetition, x * repetition), x)
    return tl.where(marks > 1, x - frequency * (marks - 0.5) - presence, x)
