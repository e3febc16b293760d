"""Products and bounds, element by element."""

from torch import Tensor
from torch.nn import functional

from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import op


@op
def multiply(backend: object, x: Tensor, by: Tensor, has_gelu: bool = False) -> None:
    """Multiplies `x` in place by `by`, or by its tanh GELU. `by` has as many columns, or one."""
    x *= functional.gelu(by, approximate="tanh") if has_gelu else by


@op
def clamp(backend: object, x: Tensor, low: float, high: float) -> Tensor:
    """Returns a copy of `x` within these bounds. NaN stays."""
    return x.clamp(low, high)


@multiply.example
def _(given: ExampleInputs) -> list[Tensor]:
    x, y, z = (given.per_token(21) for _ in range(3))
    multiply.bind(given.backend)(x, given.per_token(21))
    multiply.bind(given.backend)(y, given.per_token(1))
    multiply.bind(given.backend)(z, given.per_token(21), has_gelu=True)
    return [x, y, z]


@clamp.example
def _(given: ExampleInputs) -> list[Tensor]:
    return [clamp.bind(given.backend)(given.per_token(21), -0.25, 0.5)]
