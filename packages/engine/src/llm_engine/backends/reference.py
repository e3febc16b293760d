"""The ops in plain torch, on any device: slow, obvious, and the oracle for every kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import Batch, LayerCache, SlotState
from llm_engine.backends.contract import Activation, Backend, Matrix, Norm
from llm_engine.backends.host import lazy_zeros
from llm_engine.backends.noise import exponential_noise
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings


class ReferenceBackend(Backend):
    """Weights and KV are stored in their own formats, and all arithmetic is fp32."""

    def __init__(self, settings: EngineSettings, dtype: torch.dtype) -> None:
        super().__init__(settings, dtype)
        try:
            self.device = torch.device("cpu" if settings.device == "auto" else settings.device)
            torch.zeros(1, device=self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise SetupError(f"Cannot use the device {settings.device!r}: {cause}") from None
        self.identity = f"reference on {self.device.type}"

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return super().free_memory()

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":
            return lazy_zeros(*shape, dtype=dtype)
        return super().zeros(*shape, dtype=dtype)

    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix:
        outputs, inputs = weight.shape
        return Matrix(
            weight.to(self.device, self.dtype, copy=True),
            None if bias is None else bias.to(self.device, torch.float32, copy=True),
            activation,
            inputs,
            outputs // 2 if activation is Activation.GATED_SILU else outputs,
        )

    def prepare(self, batch: Batch, state: SlotState) -> None:
        for slot, rows in _sequences(batch):
            begin = int(state.computed[slot])
            state.computed[slot] = end = begin + rows.stop - rows.start
            batch.positions[rows] = torch.arange(begin, end)
            batch.token_ids[rows] = state.tokens[slot, begin:end]
            batch.token_slots[rows] = slot
        batch.last_rows.copy_(batch.starts[1:] - 1)

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        return table.weight[ids].float()

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        return x[indices]

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        if norm.bias is None:
            return functional.rms_norm(residual, norm.weight.shape, norm.weight, norm.eps)
        return functional.layer_norm(residual, norm.weight.shape, norm.weight, norm.bias, norm.eps)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        y = functional.linear(x, matrix.weight.float(), matrix.bias)
        if matrix.activation is Activation.GATED_SILU:
            return functional.silu(y[:, : matrix.outputs]) * y[:, matrix.outputs :]
        if matrix.activation is Activation.GELU_TANH:
            return functional.gelu(y, approximate="tanh")
        return y

    def rotate_and_store(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: LayerCache,
        rotary: Tensor | None,
        norms: tuple[Norm, Norm] | None,
    ) -> Tensor:
        queries, keys, values = _split_heads(qkv, cache)
        for i, heads in enumerate((queries, keys)):
            if norms is not None:
                heads.copy_(self.norm(heads, None, norms[i]))
            if rotary is not None:
                cos, sin = rotary[batch.positions, None].chunk(2, dim=-1)
                a, b = heads.chunk(2, dim=-1)
                heads.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))
        largest = torch.finfo(self.kv_dtype).max
        entries = torch.stack([keys, values], dim=1).clamp(-largest, largest).to(self.kv_dtype)
        _entries(cache)[_locate(cache, batch.token_slots, batch.positions)] = entries
        return queries

    def attention(self, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        shape, outputs = cache.shape, []
        for slot, rows in _sequences(batch):
            positions = torch.arange(int(batch.positions[rows.stop - 1]) + 1, device=self.device)
            entries = _entries(cache)[_locate(cache, slot, positions)].float()
            keys, values = entries.repeat_interleave(shape.heads // shape.kv_heads, 2).unbind(1)
            scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) * shape.scale
            distance = batch.positions[rows, None] - positions
            seen = (distance >= 0) & (distance < (shape.window or len(positions)))
            weights = scores.masked_fill(~seen, -torch.inf).softmax(dim=-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return torch.cat(outputs)

    def restrict(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        tokens = torch.arange(logits.shape[1], device=self.device)
        kept = (allowed[:, tokens // 32] >> tokens % 32 & 1).bool()
        logits[rows] = logits[rows].where(kept, -torch.inf)

    def sample(self, logits: Tensor, slots: Tensor, state: SlotState) -> Tensor:
        chosen = torch.zeros_like(slots)
        for row, slot in enumerate(slots.tolist()):
            length = int(state.lengths[slot])
            if state.computed[slot] == length:
                chosen[row] = token = _choose(_scores(logits[row], state, slot), state, slot)
                state.tokens[slot, length] = max(token, 0)
                state.lengths[slot] += 1
        return chosen

    def logprobs(self, logits: Tensor, targets: Tensor, width: int) -> tuple[Tensor, ...]:
        logprobs, index = logits.log_softmax(dim=-1), targets.clamp(min=0).long()[:, None]
        ranks = (logits > logits.gather(1, index)).sum(dim=-1) + 1
        top, top_ids = logprobs.topk(width)
        return logprobs.gather(1, index)[:, 0], ranks.int(), top_ids.int(), top


def _sequences(batch: Batch) -> Iterator[tuple[int, slice]]:
    starts = batch.starts.tolist()
    return zip(batch.slots.tolist(), map(slice, starts, starts[1:]), strict=True)


def _split_heads(qkv: Tensor, cache: LayerCache) -> tuple[Tensor, ...]:
    shape = cache.shape
    heads = qkv.unflatten(1, (-1, shape.head_size))
    return tuple(heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1))


def _entries(cache: LayerCache) -> Tensor:
    """[blocks * block_size, key or value, kv_heads, head_size]"""
    return cache.blocks.view(-1, 2, cache.shape.kv_heads, cache.shape.head_size)


def _locate(cache: LayerCache, slots: Tensor | int, positions: Tensor) -> Tensor:
    size = cache.block_size
    return cache.block_table[slots, positions // size].long() * size + positions % size


def _scores(logits: Tensor, state: SlotState, slot: int) -> Tensor:
    scores, history = logits.clone(), state.tokens[slot, : int(state.lengths[slot])]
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


def _choose(scores: Tensor, state: SlotState, slot: int) -> int:
    if not scores.max().isfinite():
        return -1
    if state.temperature[slot] == 0:
        return int(scores.argmax())
    weights = ((scores - scores.max()) / state.temperature[slot]).exp()
    weights[weights < state.min_p[slot]] = 0
    if 0 < (k := int(state.top_k[slot])) < len(weights):
        weights[weights < weights.topk(k).values[-1]] = 0
    if state.top_p[slot] < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[int((mass < state.top_p[slot] * mass[-1]).sum())]] = 0
    noise = exponential_noise(int(state.seed[slot]), int(state.lengths[slot]), len(weights))
    return int((weights / torch.from_numpy(noise).to(weights.device)).argmax())
