"""The multi-token prediction (MTP) head that a checkpoint may have beside its model."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.layers.sharding import Shard
from llm_engine.models.base import Model
from llm_engine.models.eagle import EagleHead
from llm_engine.models.gguf.checkpoint import open_checkpoint
from llm_engine.models.leftovers import refuse_unread
from llm_engine.models.mtp_layout import MtpLayout
from llm_engine.models.quantization.kv_scales import KVScales
from llm_engine.models.quantization.registry import Quantization
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles

# DeepSeek and GLM store the model's own tables once more in the head.
_COPIES = ("embed_tokens.", "shared_head.head.")


class MtpHead(EagleHead):
    """Blocks of the target's own kind, on a projection of a hidden state and the next token.

    The hidden states that it takes and gives are those after a final norm. It borrows the target's
    tables, and is divided among ranks as the target is.
    """

    def __init__(self, layout: MtpLayout, weights: Weights, target: Model) -> None:
        self._backend, self._target = weights.backend, target
        self.taps, self.size = (len(target.decoder.blocks),), target.head.inputs
        own = replace(weights, shard=replace(weights.shard, layers=None)) / layout.prefix
        self._embedding_norm = layout.norm(own, layout.embedding_norm)
        self._hidden_norm = layout.norm(own, layout.hidden_norm)
        self._projection = own.linear(2 * self.size, {layout.projection: self.size})
        self._is_hidden_first, blocks = layout.is_hidden_first, layout.blocks(own)
        if any(block.attention.states for block in blocks):
            raise SetupError(
                "This MTP head has a layer with a recurrent state, which a drafter cannot keep."
            )
        self._decoder = own.decoder(
            len(blocks), blocks.__getitem__, lambda: layout.norm(own, layout.final_norm)
        )
        self.caches = tuple(cache for block in blocks for cache in block.attention.caches)
        self.digest = b"mtp"

    def fuse(self, features: Tensor) -> Tensor:
        return features

    def forward(self, hidden: Tensor, next_ids: Tensor, batch: Batch) -> Tensor:
        backend, tokens = self._backend, self._target.embedding.lookup(next_ids)
        parts = [self._embedding_norm(tokens), self._hidden_norm(hidden)]
        x = self._projection(backend.join(parts[::-1] if self._is_hidden_first else parts))
        untapped = replace(batch, taps=(), features=None)  # those are the target's
        return self._decoder(backend.join([x], is_residual=True), None, untapped)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target.head(hidden)


class MtpCheckpoint:
    """The tensors of a checkpoint that are its MTP head's.

    They alone tell whether there is one: a copy that drops them often keeps the config, and some
    families' configs do not mention the head.
    """

    def __init__(self, layout: MtpLayout, files: ModelFiles, quantization: Quantization) -> None:
        self._layout, self._quantization = layout, quantization
        self._stored = stored = open_checkpoint(files, is_quiet=True)
        prefix = f"{layout.prefix}."
        stored.entries = {
            name: entry
            for name, entry in stored.entries.items()
            if name.startswith(prefix) and not name.removeprefix(prefix).startswith(_COPIES)
        }
        self._source = quantization.source(stored)
        self.probe = f"{prefix}{layout.projection}.weight"  # a tensor that no other layer has
        self.has_head = self.probe in self._source

    def load(self, target: Model, shard: Shard, check_memory: Callable[[int], None]) -> MtpHead:
        """Build this rank's part of the head. `check_memory` is first told its rough size."""
        backend, quantization = target.head.backend, self._quantization
        plain = backend.dtype.itemsize
        width = quantization.widths(plain).matrix if quantization.quantizer else plain
        check_memory(round(self._source.weight_bytes(plain) * width / plain / shard.tensor.size))
        weights = Weights(
            self._source,
            backend,
            shard=shard,
            rounding=quantization.quantizer,
            kv_scales=KVScales(self._stored, backend, quantization.kv_scheme),
        )
        head = MtpHead(self._layout, weights, target)
        if shard.tensor.rank == 0:  # it alone reads some biases
            refuse_unread(self._stored)
        head.digest += self._source.finish()
        return head
