"""Builds a model with no weights, to learn its shapes and sizes."""

from typing import NamedTuple

from llm_engine.layers.sharding import Shard
from llm_engine.models.base import Model, ModelConfig
from llm_engine.models.dummy import CountingCheckpoint, meta_backend
from llm_engine.models.footprint import WeightWidths
from llm_engine.models.quantization.registry import Quantization
from llm_engine.models.weights import Projections, Weights


class ModelOutline(NamedTuple):
    """A model whose weights have their shapes, and no memory."""

    model: Model
    parameters: int
    matrices: int  # of those, the ones that quantization is for: in linear layers and experts,
    tables: int  # and in the embedding and the output head
    projections: list[Projections]

    @classmethod
    def of(
        cls, code: type[Model], config: ModelConfig, shard: Shard, quantization: Quantization
    ) -> "ModelOutline":
        counter, quantizable = CountingCheckpoint(), quantization.counter()
        weights = Weights(counter, meta_backend(), shard=shard, rounding=quantizable)
        model = code(config, weights, 1)
        matrices, tables = quantizable.elements, quantizable.table_elements
        return cls(model, counter.elements, matrices, tables, weights.projections)

    def weight_bytes(self, widths: WeightWidths) -> int:
        return widths.of(self.parameters, self.matrices, self.tables)
