"""Rounds a model one layer at a time, as its text passes through."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_engine.backends.groups import Group
from llm_engine.backends.parameters import Activation
from llm_engine.backends.quantized import Quantized
from llm_engine.layers.basic import Linear
from llm_engine.layers.sharding import Shard
from llm_engine.models.base import Model
from llm_engine.models.calibration.batches import batch_for
from llm_engine.models.calibration.feedback import round_with_feedback
from llm_engine.models.calibration.source import stored_form
from llm_engine.models.tensors import numbers_of
from llm_engine.models.weights import Projections, Weights

_MIDDLE_STAGE = Group(1, 3)  # of a pipeline: it loads no embedding and no head


class CalibratingLinear(Linear):
    """A linear layer that is called twice: in the original model, and then in the rounded one.

    At the second call it knows its inputs in both, and rounds itself before it multiplies.
    """

    rounded: Quantized

    def __init__(
        self,
        pool: Executor,
        backend: Backend,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation,
        group: Group,
    ) -> None:
        super().__init__(backend, weight, bias, activation, group)
        self._pool, self._weight, self._bias = pool, weight, bias
        self._exact: list[Tensor] = []

    def partial(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        self.backend.synchronize()
        if self._exact:
            self.rounded = round_with_feedback(self._pool, self._weight, self._exact.pop(), x)
            self.matrix = self._pack(self.rounded, self._bias, self.matrix.activation)
        else:
            self._exact.append(x.bfloat16())  # far finer than its difference from the second's
        return super().partial(x, batch)


class LayerRounder:
    """Carries a text through the original layers and the rounded ones, which it makes in turn."""

    def __init__(
        self,
        pool: Executor,
        build: Callable[[Weights], Model],
        weights: Weights,
        text: Tensor,
        length: int,
    ) -> None:
        self._build, self._length = build, length
        self._weights = replace(weights, make_linear=partial(CalibratingLinear, pool))
        self._residuals = text, text.clone()

    def round(self, layer: int) -> dict[str, Tensor]:
        """Round the next layer's linear modules, and return them as they are stored."""
        shard = Shard(pipeline=_MIDDLE_STAGE, layers=range(layer, layer + 1))
        weights = replace(self._weights, shard=shard, projections=[], matrices=[])
        model, backend, length = self._build(weights), weights.backend, self._length
        batch = batch_for(backend, model, len(self._residuals[0]) // length, length, length)
        for residual in self._residuals:
            backend.add(residual, model.decoder.blocks[0](residual, None, batch))
        backend.synchronize()
        tensors: dict[str, Tensor] = {}
        for each in weights.projections:
            if isinstance(each.layer, CalibratingLinear):
                sizes = {name: sum(map(len, rows)) for name, rows in each.rows.items()}
                tensors |= stored_form(each.layer.rounded[_stored_order(each)], sizes)
        return tensors


def _stored_order(projections: Projections) -> Tensor:
    """A whole layer's rows in the order of its modules, whose rows it may have rearranged."""
    orders = [numbers_of(rows).argsort() for rows in projections.rows.values()]
    starts = accumulate(map(len, orders), initial=0)
    return torch.cat([start + order for start, order in zip(starts, orders, strict=False)])
