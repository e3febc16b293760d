"""Rounds a matrix to int4 with error feedback, so that its outputs change little.

It is GPTQ: inputs are rounded one after another, and those that are left make up for the error so
far. They also make up for the error that earlier layers have put into the inputs. A group's inputs
are rounded in a row, so the result needs no permutation at run time, and each group's scale can
be chosen by trial.
"""

from concurrent.futures import Executor
from functools import partial

import torch
from torch import Tensor

from llm_engine.backends.quantized import BLOCK, Coding, Quantized
from llm_engine.models.calibration.threads import product
from llm_engine.models.quantization.rounding import in_whole_blocks

# Damping, as a share of the inputs' mean power, keeps weights from fitting the text's accidents.
_LEAST_DAMPING = 0.02
_DAMPING = 0.4  # more, times the inputs for each token beyond `_FEW_INPUTS`
_FEW_INPUTS = 0.2
_WIDTHS = 1.05, 1.02, 0.99, 0.96, 0.93, 0.9, 0.87, 0.84  # tried for a group's grid, over its range
_MOST_ROWS = 1024  # of a task


def round_with_feedback(pool: Executor, weight: Tensor, exact: Tensor, seen: Tensor) -> Quantized:
    """Find the int4 matrix whose product with `seen` is near that of `weight` with `exact`.

    Those are the inputs, [tokens, inputs], in the rounded model and in the original.
    """
    inputs, order = weight.shape[1], _by_power(seen)
    pull = _permuted(_pull(pool, weight, exact, seen), order)
    factor = _factor(pool, _permuted(seen, order))
    tasks = -(-len(weight) // _MOST_ROWS)
    rows = _permuted(weight, order).tensor_split(tasks)
    parts = pool.map(partial(_round_rows, factor), rows, pull.tensor_split(tasks))
    codes, scales, zeros = (torch.cat(each) for each in zip(*parts, strict=True))
    if not scales.isfinite().all():
        raise FloatingPointError("A layer's weights are not finite.")
    groups = order[::BLOCK].argsort()
    return Quantized(
        Coding.INT4, codes[:, order.argsort()], scales[:, groups], zeros[:, groups], inputs
    )


def _by_power(x: Tensor) -> Tensor:
    """Order the groups, and the inputs within each, from the weakest to the strongest."""
    power = torch.stack([rows.square().sum(0) for rows in x.split(256)]).sum(0)
    if not power.isfinite().all():
        raise FloatingPointError("A layer's inputs are not finite.")
    power = in_whole_blocks(power).view(-1, BLOCK)
    groups = power.sum(1).argsort(stable=True)
    return (power[groups].argsort(dim=1, stable=True) + BLOCK * groups[:, None]).flatten()


def _permuted(x: Tensor, order: Tensor) -> Tensor:
    """The columns of `x` in that order, with zeros for those that fill up the last group."""
    return in_whole_blocks(x).gather(1, order.expand(len(x), -1))


def _pull(pool: Executor, weight: Tensor, exact: Tensor, seen: Tensor) -> Tensor:
    """How each output's inherited error correlates with each input, by the cheaper bracketing."""
    weight, drift = weight.float(), exact.to(torch.float32, copy=True).sub_(seen)
    if 2 * len(weight) < weight.shape[1]:
        return product(pool, product(pool, drift, weight.T).T, seen)
    return product(pool, weight, product(pool, drift.T, seen))


def _factor(pool: Executor, x: Tensor) -> Tensor:
    """The lower Cholesky factor of the inputs' damped second moments."""
    moments = product(pool, x.T, x, is_symmetric=True)
    damping = _LEAST_DAMPING + _DAMPING * max(x.shape[1] / len(x) - _FEW_INPUTS, 0)
    del x
    moments.diagonal().add_(damping * float(moments.diagonal().mean()) or 1)
    factor: Tensor = torch.linalg.cholesky(moments)
    return factor


def _round_rows(factor: Tensor, rows: Tensor, pull: Tensor) -> tuple[Tensor, ...]:
    """The codes, scales and zeros of some rows, whose inputs are rounded from the last one back.

    They minimize |factor.T @ errors + inherited|, of which entry i depends on inputs i and later.
    """
    errors = rows.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    inherited = torch.linalg.solve_triangular(factor, pull.T, upper=False).contiguous()
    found = []
    for start in range(0, len(factor), BLOCK)[::-1]:
        own, done = slice(start, start + BLOCK), slice(start + BLOCK, None)
        owed = torch.addmm(inherited[own], factor[done, own].T, errors[done])
        shift = torch.linalg.solve_triangular(factor[own, own].T, owed, upper=True)
        codes, scales, zeros = _round_group(errors[own] + shift, factor[own, own])
        errors[own] -= (codes - zeros) * scales
        found.append((codes.to(torch.int8), scales, zeros.to(torch.int8)))
    return tuple(torch.cat(each[::-1]).T for each in zip(*found, strict=True))


def _round_group(wanted: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round [inputs of a group, rows] on grids of each width, and keep each row's best."""
    low, high = wanted.amin(0).clamp_(max=0), wanted.amax(0).clamp_(min=0)
    # In as many bits as every backend keeps exactly.
    scales = (torch.tensor(_WIDTHS)[:, None] * (high - low) / 15).bfloat16().float()
    inverses = scales.reciprocal().nan_to_num_(posinf=0)
    zeros = (-0.5 - (low + high) / 2 * inverses).round_().clamp_(-8, 7)
    # From here on, in steps of each grid: [inputs, widths * rows].
    places = torch.addcmul(zeros, wanted.contiguous()[:, None], inverses).flatten(1)
    codes, errors = torch.empty_like(places), torch.empty_like(places)
    feedback = (factor / factor.diagonal()).T.contiguous()
    for i in reversed(range(BLOCK)):
        place, code = places[i], codes[i]
        torch.addmv(place, errors[i + 1 :].T, feedback[i, i + 1 :], out=code)
        torch.sub(place, code.round_().clamp_(-8, 7), out=errors[i])
    losses = (factor.T @ errors).square_().sum(0).view_as(scales) * scales.square()
    best = losses.argmin(0, keepdim=True)
    codes = codes.view(BLOCK, *scales.shape).gather(1, best.expand(BLOCK, 1, -1))[:, 0]
    return codes, scales.gather(0, best), zeros.gather(0, best)
