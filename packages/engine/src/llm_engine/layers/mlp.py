"""A block's feed-forward part: one network, or a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.ops.gates import output_gate
from llm_engine.backends.parameters import Activation, Matrix, Routing
from llm_engine.backends.quantized import Quantized
from llm_engine.layers.basic import Linear, parameters_of
from llm_proto.errors import SetupError


@dataclass(frozen=True)
class Mlp:
    """A feed-forward network of two layers."""

    up: Linear  # with the activation
    down: Linear

    @property
    def parameters(self) -> int:
        return parameters_of(self.up, self.down)

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        return self.down(self.up(x, batch), batch)


class Router(Linear):
    """The layer whose logits choose experts. Neither they nor its weight are rounded."""

    def _pack(
        self, weight: Tensor | Quantized, bias: Tensor | None, activation: Activation
    ) -> Matrix:
        assert isinstance(weight, Tensor)
        return self.backend.pack_router(weight)


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, of which a router chooses a few for each token."""

    router: Linear
    routing: Routing
    experts: Mlp  # with a matrix for each that this rank has
    shared: Mlp | None = None  # which every token goes through
    shared_gate: Linear | None = None  # to one logit, whose sigmoid weighs `shared`
    _gate: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.shared_gate is not None:
            object.__setattr__(self, "_gate", output_gate.bind(self.router.backend))
        chosen, groups, best = self.routing.chosen, self.routing.groups, self.routing.chosen_groups
        size, rest = divmod(self.router.outputs, groups)
        if rest or best > groups or chosen > size * best:
            raise SetupError(
                f"This config.json is not supported: {chosen} experts cannot be chosen from "
                f"{best} of {groups} groups of {size}."
            )

    @property
    def parameters(self) -> int:
        """The weights that multiply one token."""
        used = self.experts.parameters * self.routing.chosen // self.router.outputs
        shared = self.shared.parameters if self.shared else 0
        return parameters_of(self.router, self.shared_gate) + used + shared

    def __call__(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        out = self.routed(x, self.router(x, batch), batch)
        if self.shared is not None:
            shared = self.shared.down.partial(self.shared.up(x, batch), batch)
            if self.shared_gate is not None:
                self._gate(shared, self.shared_gate(x, batch))
            self.router.backend.add(out, shared)
        return self.experts.down.group.sum(out)

    def routed(self, x: Tensor, logits: Tensor, batch: Batch | None) -> Tensor:
        """Returns this rank's term of the chosen experts' weighted sum."""
        up, down = self.experts.up.matrix, self.experts.down.matrix
        return self.router.backend.experts(x, logits, self.routing, up, down)
