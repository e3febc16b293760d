"""What the choice of a token means, one row at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from llm_engine.backends.buffers import SlotState
from llm_engine.backends.noise import exponential_noise


def choices(slots: Tensor, ends: Tensor, state: SlotState) -> Iterator[tuple[int, int, int]]:
    """The row, slot and position of each token to choose."""
    for row, (slot, end) in enumerate(zip(slots.tolist(), ends.tolist(), strict=True)):
        if end and (position := int(state.computed[slot]) + end) >= state.lengths[slot]:
            yield row, slot, position


def weights_of(logits: Tensor, state: SlotState, slot: int, position: int) -> Tensor | None:
    """Probabilities over that of the likeliest token; None if the scores are not finite."""
    scores = _scores(logits, state, slot, position)
    if not scores.max().isfinite():
        return None
    if state.temperature[slot] == 0:
        return torch.zeros_like(scores).index_fill(0, scores.argmax(), 1)
    weights = ((scores - scores.max()) / state.temperature[slot]).exp()
    weights[weights < state.min_p[slot]] = 0
    if 0 < (k := int(state.top_k[slot])) < len(weights):
        weights[weights < weights.topk(k).values[-1]] = 0
    if state.top_p[slot] < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[int((mass < state.top_p[slot] * mass[-1]).sum())]] = 0
    return weights


def draw(weights: Tensor, seed: int, position: int) -> int:
    noise = exponential_noise(seed, position, len(weights))
    return int((weights / torch.from_numpy(noise).to(weights.device)).argmax())


def _scores(logits: Tensor, state: SlotState, slot: int, position: int) -> Tensor:
    scores, history = logits.clone(), state.tokens[slot, :position]
    biased = state.bias_ids[slot] >= 0
    scores[state.bias_ids[slot, biased]] += state.bias_values[slot, biased]
    if len(history) < state.min_lengths[slot]:
        scores[state.stop_ids[slot, state.stop_ids[slot] >= 0]] = -torch.inf
    seen, penalty = scores[history], state.repetition_penalty[slot]
    scores[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
    counts = history[int(state.prompt_lengths[slot]) :].bincount(minlength=len(scores))
    scores -= state.frequency_penalty[slot] * counts
    scores -= state.presence_penalty[slot] * (counts > 0)
    return scores
