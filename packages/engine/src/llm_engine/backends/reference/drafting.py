"""Speculation's ops in plain torch."""

import math

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.drafting import BEST_MATCH, COIN_NOISE, RESIDUAL_NOISE, DraftOps
from llm_engine.backends.noise import exponential_noise
from llm_engine.backends.reference.sampling import choices, draw, weights_of


class ReferenceDraftOps(DraftOps):
    def match(self, slots: Tensor, widths: Tensor, least: int, most: int, state: SlotState) -> None:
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

    def propose(self, chosen: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> None:
        for row, slot, position in choices(slots, ends, state):
            if chosen[row] >= 0 and position == state.lengths[slot] + state.drafted[slot]:
                state.tokens[slot, position] = chosen[row]
                state.drafted[slot] += 1

    def append(self, batch: Batch, tokens: int, sequences: int, state: SlotState) -> None:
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

    def successors(self, batch: Batch, state: SlotState) -> Tensor:
        used = batch.token_slots >= 0
        return state.tokens[batch.token_slots * used, (batch.positions + 1) * used] * used

    def spread(self, logits: Tensor, columns: Tensor) -> Tensor:
        return logits[:, columns].where(columns >= 0, -torch.inf)

    def weigh(self, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> Tensor:
        out = torch.zeros_like(logits)
        for row, slot, position in choices(slots, ends, state):
            if (weights := weights_of(logits[row], state, slot, position)) is not None:
                out[row] = weights / weights.sum()
        return out

    def settle(
        self, chosen: Tensor, p: Tensor, q: Tensor, q_rows: Tensor, batch: Batch, state: SlotState
    ) -> None:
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
