"""The residual addition, fused with the norm that follows it."""

import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import op
from llm_engine.backends.parameters import Norm


@op
def norm(backend: object, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    """Adds `update` to `residual` in place, and returns the normalized sum.

    With no update, `residual` may be any activations.
    """
    if update is not None:
        residual += update
    if norm.bias is None:
        return functional.rms_norm(residual, norm.weight.shape, norm.weight, norm.eps)
    return functional.layer_norm(residual, norm.weight.shape, norm.weight, norm.bias, norm.eps)


@norm.example
def _(given: ExampleInputs) -> list[Tensor]:
    weight, bias = given.put(given.random(75)), given.put(given.random(75))
    residual, normalize = given.per_token(75, torch.float32), norm.bind(given.backend)
    rms = normalize(residual, given.per_token(75), Norm(weight, None, 1e-5))
    return [rms, normalize(residual, None, Norm(weight, bias, 1e-5)), residual]
