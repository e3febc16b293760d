"""A mixture whose experts work in a space narrower than the residual stream."""

from dataclasses import dataclass

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.layers.basic import Linear, parameters_of
from llm_engine.layers.mlp import Mixture


@dataclass(frozen=True, kw_only=True)
class LatentMixture(Mixture):
    """A mixture with a projection on each side of its routed experts. Every rank has both."""

    compress: Linear
    expand: Linear  # being linear, it can take each rank's term before their sum

    @property
    def parameters(self) -> int:
        return super().parameters + parameters_of(self.compress, self.expand)

    def routed(self, x: Tensor, logits: Tensor, batch: Batch | None) -> Tensor:
        return self.expand(super().routed(self.compress(x, batch), logits, batch), batch)
