"""Accepting drafts by the ratio of two distributions."""

import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState
from llm_engine.backends.cuda.kernels.noise import exponential_noise, noise_key
from llm_engine.backends.cuda.kernels.sample import row_options
from llm_engine.backends.ops.drafts import COIN_NOISE, RESIDUAL_NOISE

_COIN, _RESIDUAL = tl.constexpr(COIN_NOISE), tl.constexpr(RESIDUAL_NOISE)


def settle(
    chosen: Tensor, p: Tensor, q: Tensor, q_rows: Tensor, batch: Batch, state: SlotState
) -> None:
    _settle[(len(chosen),)](
        chosen,
        p,
        q,
        q_rows,
        batch.slots,
        batch.ends,
        state.tokens,
        state.lengths,
        state.computed,
        state.drafted,
        state.seed,
        state.tokens.stride(0),
        p.stride(0),
        q.stride(0),
        **row_options(p.shape[1]),
    )


@triton.jit
def _settle(
    chosen: tl.tensor,
    p: tl.tensor,
    q: tl.tensor,
    q_rows: tl.tensor,
    slots: tl.tensor,
    ends: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    computed: tl.tensor,
    drafted: tl.tensor,
    seeds: tl.tensor,
    tokens_stride: tl.tensor,
    P_STRIDE: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, end = tl.load(slots + row).to(tl.int64), tl.load(ends + row)
    position, seed = (tl.load(computed + slot) + end).to(tl.int64), tl.load(seeds + slot)
    depth, plain = position - tl.load(lengths + slot), tl.load(chosen + row)
    if (end == 0) | (depth < 0) | (depth >= tl.load(drafted + slot)) | (plain < 0):
        return
    p += row * P_STRIDE
    q += (tl.load(q_rows + slot) + depth) * Q_STRIDE
    token = tl.load(tokens + slot * tokens_stride + position)
    coin = tl.exp(-exponential_noise(noise_key(seed, position + _COIN), tl.full((), 0, tl.int32)))
    if coin * tl.load(q + token) >= tl.load(p + token):
        key = noise_key(seed, position + _RESIDUAL)
        best, best_token = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.int32)
        for base in range(0, VOCAB, LANES):
            other = base + tl.arange(0, LANES)
            excess = tl.load(p + other, other < VOCAB, 0.0) - tl.load(q + other, other < VOCAB, 0.0)
            speed = excess / exponential_noise(key, other)
            best, best_token = tl.maximum(best, speed), tl.where(speed > best, other, best_token)
        # With no excess anywhere, the two differ only by rounding.
        winner = tl.min(tl.where(best == tl.max(best), best_token, VOCAB))
        token = tl.where(tl.max(best) > 0, winner, plain)
    tl.debug_barrier()  # every warp has read the plain choice
    tl.store(chosen + row, token)
