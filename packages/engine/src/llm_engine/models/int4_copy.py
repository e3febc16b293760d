"""Builds a loaded model once more, with its weights in 4 bits, to draft for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.backends.quantized import Quantized
from llm_engine.layers.basic import Embedding
from llm_engine.layers.sharding import Shard
from llm_engine.models.base import Model
from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.dummy import CountingCheckpoint, DummyCheckpoint, meta_backend
from llm_engine.models.gguf.checkpoint import open_checkpoint
from llm_engine.models.loading import LoadedModel, ModelLoader
from llm_engine.models.quantization.kv_scales import KVScales
from llm_engine.models.quantization.rounding import Int4Quantizer
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles


@dataclass(frozen=True)
class Int4Copier:
    """Makes a copy that has a model's caches, embedding and adapters, and no media encoder."""

    loader: ModelLoader
    original: LoadedModel
    shard: Shard
    files: ModelFiles | None  # None for dummy weights

    @property
    def size(self) -> int:
        """About the most bytes that the copy takes."""
        return round(self.original.parameters * Int4Quantizer.bits / 8)

    def build(self, backend: Backend, keep_free: int = 0) -> Model:
        """Read the weights again. Raises `SetupError` once under `keep_free` bytes are free."""
        loader, model = self.loader, self.original.model
        source: Checkpoint | DummyCheckpoint
        if self.files is None:
            source, kv_scales = DummyCheckpoint(backend.device, backend.dtype), None
        else:
            source = open_checkpoint(self.files, is_quiet=self.shard.tensor.rank > 0)
            kv_scales = KVScales(source, backend, loader.quantization.kv_scheme)
        weights = _CopyWeights(
            source,
            backend,
            shard=self.shard,
            rounding=_CopyQuantizer(backend, keep_free),
            kv_scales=kv_scales,
            original=model,
        )
        copy = type(model)(loader.config, weights, loader.max_model_len)
        source.finish()
        for own, theirs in zip(weights.projections, self.original.projections, strict=True):
            own.layer.adapters = theirs.layer.adapters
        return copy


@dataclass(frozen=True, kw_only=True)
class _CopyWeights(Weights):
    original: Model  # whose tables it takes, since a token reads only one row of each

    def whole(self) -> Weights:
        """Tensors that have no memory, since drafts come after all media."""
        return Weights(CountingCheckpoint(), meta_backend(), prefix=self.prefix)

    def vocabulary(
        self, table: Weights, head: Weights | None, rows: int, size: int, is_exact: bool = False
    ) -> tuple[Embedding, Embedding]:
        return self.original.embedding, super().vocabulary(head or table, None, rows, size)[0]

    def layer_table(
        self, layer: int, shape: tuple[int, int], width: int, stand_ins: Mapping[int, int]
    ) -> Embedding:
        first = self.shard.layers.start if self.shard.layers else 0
        table = self.original.decoder.blocks[layer - first].table
        assert table is not None
        return table


class _CopyQuantizer(Int4Quantizer):
    def __init__(self, backend: Backend, keep_free: int) -> None:
        self._backend, self._keep_free = backend, keep_free

    @property
    def for_tables(self) -> Self:
        """Itself: an error in the output head costs only a draft."""
        return self

    def __call__(self, weight: Tensor, device: torch.device) -> Quantized:
        # Asked for each matrix, since the machine's other workers may be loading too.
        if self._keep_free and self._backend.free_memory() < self._keep_free:
            raise SetupError("Other programs took the memory for the 4-bit copy while it loaded.")
        return super().__call__(weight, device)
