"""A model's parameters, as ops take them."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor


class Activation(IntEnum):
    """The function that follows a product. csrc/ops/product.h has the same numbers."""

    NONE = 0
    GELU_TANH = 1
    GATED_SILU = 2  # silu(first half of the outputs) * second half
    SILU = 3
    GATED_GELU = 4  # likewise, with the tanh form
    GELU = 5
    SQUARED_RELU = 6
    GATED_CLAMPED = 7  # g * sigmoid(1.702 g) * (v + 1), with g at most 7 and v within 7 of 0
    RELU = 8
    GATED_EXACT_GELU = 9

    @property
    def is_gated(self) -> bool:
        return self.name.startswith("GATED")


@dataclass(frozen=True)
class Matrix:
    """A linear layer's parameters, in the layout of the backend that packed them."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation
    inputs: int
    outputs: int  # after the activation
    count: int = 1  # of like matrices that it holds, such as experts
    first: int = 0  # the number, in the whole, of a table's first row or of the first expert

    @property
    def nbytes(self) -> int:
        """The bytes of all its tensors, since a subclass may keep more than `weight`."""
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))

    @property
    def parameters(self) -> int:
        return self.count * self.inputs * self.outputs * (2 if self.activation.is_gated else 1)


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with a bias, a layer norm."""

    weight: Tensor  # float32
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class HeadOptions:
    """The less common steps between an attention layer's projection and its cache."""

    has_keys: bool = True  # otherwise there are only queries, and nothing is stored
    has_values: bool = True  # otherwise they are the keys, before their norm and rotation
    value_eps: float = 0.0  # if set, each value head gets an RMS norm that has no weight
    value_scale: float = 1.0  # after that
    query_scales: Tensor | None = None  # float32 [positions]: on queries, after their norm
    is_interleaved: bool = False  # whether rotary pairs are neighbours, or half the width apart


@dataclass(frozen=True)
class Routing:
    """How a row's experts are chosen by their scores, which are also their weights."""

    chosen: int
    is_sigmoid: bool = False  # of the logits; otherwise their softmax
    normalizes: bool = True  # the chosen weights then add up to 1
    factor: float = 1.0  # on the weights, after that
    bias: Tensor | None = None  # float32; added to the scores for choosing only
    # Experts come from the best few groups. A group counts its best; with a sigmoid, its best two.
    groups: int = 1
    chosen_groups: int = 1
    logit_bias: Tensor | None = None  # float32; added to the logits before anything else
    expert_factors: Tensor | None = None  # float32; like `factor`, for each expert
    # A weight then multiplies its expert's input and not its output, and the logits choose.
    weighs_inputs: bool = False


@dataclass(frozen=True)
class Adapters:
    """Room for several LoRA adapters of one matrix. Each part of its outputs has an A and a B."""

    a: Tensor  # [adapters, parts * rank * inputs], with the inputs padded to a multiple of 16
    b: Tensor  # [adapters, ...]: the parts' [outputs, rank] together, as `Backend.arrange` has them
    ranks: Tensor  # int32 [adapters, parts]; beyond its rank, an adapter has zeros
    scales: Tensor  # float32 [adapters, parts]
    sizes: tuple[int, ...]  # of up to three parts; a gated matrix has two
    rank: int  # a multiple of 16
