"""The soft cap, of attention's scores and of logits."""

import triton
import triton.language as tl


@triton.jit
def soft_capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Returns CAP * tanh(x / CAP). Near 0 a series keeps its relative precision."""
    ratio = x * (1 / CAP)
    square, small = ratio * ratio, tl.exp(-2 * tl.abs(ratio))
    series = tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15)
    series = tl.fma(tl.fma(series, square, -1 / 3), square, 1.0)
    far = CAP * (1 - small) / (1 + small)
    return tl.where(square < 0.0625, x * series, tl.where(x < 0, -far, far))
