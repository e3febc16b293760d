"""EAGLE and EAGLE-3: a Llama block that goes from a hidden state and the next token to the next."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
import torch
from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_engine.layers.attention import Attention
from llm_engine.layers.mixer import Cache
from llm_engine.models.base import Model
from llm_engine.models.head_checkpoint import HeadCheckpoint
from llm_engine.models.llama import LlamaConfig, LlamaLayers
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError

_MOST_PADDING = 1024  # of a vocabulary


class _Options(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] | None = None
    norm_before_residual: bool = False
    norm_output: bool = False
    eagle_config: "_Options | None" = None

    def __post_init__(self) -> None:
        if self.norm_output:
            raise ValueError("norm_output cannot be true")


class _BiasedLayers(LlamaLayers):
    always_qkv_bias = True


class EagleHead(ABC):
    """A draft head that predicts the next hidden state, with attention and KV of its own."""

    taps: tuple[int, ...]  # the target's layers that it reads
    size: int  # of its hidden state
    caches: tuple[Cache, ...]
    digest: bytes

    @abstractmethod
    def fuse(self, features: Tensor) -> Tensor:
        """Make a hidden state of the target's features."""

    @abstractmethod
    def forward(self, hidden: Tensor, next_ids: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...


def load_eagle(
    raw: dict[str, Any], checkpoint: HeadCheckpoint, backend: Backend, target: Model, length: int
) -> EagleHead:
    """Load a head as its authors, SpecForge or Speculators save it.

    Its tensors tell the version.
    """
    try:
        config = msgspec.convert(raw.get("transformer_layer_config") or raw, LlamaConfig)
        options = msgspec.convert(raw, _Options)
    except msgspec.ValidationError as error:
        raise SetupError(
            f"The config.json of {checkpoint.name!r} is not supported: {error}."
        ) from None
    if abs(config.vocab_size - (vocab := target.head.outputs)) > _MOST_PADDING:
        raise SetupError(
            f"The draft head {checkpoint.name!r} does not fit this model: it is for a vocabulary "
            f"of {config.vocab_size:,} tokens, not {vocab:,}."
        )
    weights = Weights(checkpoint, backend)
    block = weights / ("midlayer" if "midlayer.hidden_norm.weight" in weights else "layers.0")
    is_biased = "self_attn.q_proj.bias" in block
    layers = (_BiasedLayers if is_biased else LlamaLayers)(config, weights, length)
    if "hidden_norm.weight" in block:
        return Eagle3(layers, options, checkpoint, weights, block, target)
    return Eagle(layers, checkpoint, weights, target)


class Eagle(EagleHead):
    """The first EAGLE, which predicts the target's final hidden state and borrows its tables."""

    def __init__(
        self, layers: LlamaLayers, checkpoint: HeadCheckpoint, weights: Weights, target: Model
    ) -> None:
        self._backend, self._target, config = weights.backend, target, layers.config
        self.taps, self.size = (len(target.decoder.blocks),), target.head.inputs
        self._fc = weights.linear(2 * self.size, {"fc": self.size}, bias="fc.bias" in weights)
        first = weights / "layers.0"  # it has no norm before its attention
        self._attention = layers.attention(first / "self_attn", 0)
        self._mlp_norm = first.add_norm("post_attention_layernorm", self.size, config.rms_norm_eps)
        self._mlp = layers.mlp(first / "mlp")
        self._rest = [
            layers.block(weights / f"layers.{i}", i) for i in range(1, config.num_hidden_layers)
        ]
        self.caches = self._attention.caches * config.num_hidden_layers
        self.digest = checkpoint.finish("embed_tokens.weight", "lm_head.weight")

    def fuse(self, features: Tensor) -> Tensor:
        return features

    def forward(self, hidden: Tensor, next_ids: Tensor, batch: Batch) -> Tensor:
        backend = self._backend
        x = self._fc(backend.join([self._target.embedding.lookup(next_ids), hidden]))
        residual = backend.join([x], is_residual=True)
        update = self._mlp(self._mlp_norm(residual, self._attention(x, batch)))
        for block in self._rest:
            update = block(residual, update, batch)
        backend.add(residual, update)
        return backend.join([residual])

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target.head(hidden)


class Eagle3(EagleHead):
    """EAGLE-3, which reads three target layers and has its own head over the commonest tokens."""

    def __init__(
        self,
        layers: LlamaLayers,
        options: _Options,
        checkpoint: HeadCheckpoint,
        weights: Weights,
        block: Weights,
        target: Model,
    ) -> None:
        self._backend, self.size = weights.backend, layers.config.hidden_size
        size, eps, vocab = self.size, layers.config.rms_norm_eps, target.head.outputs
        self.taps = _taps(options, len(target.decoder.blocks), checkpoint.name)
        self._keeps_normed = options.norm_before_residual
        self._fc = weights.linear(
            len(self.taps) * target.head.inputs, {"fc": size}, bias="fc.bias" in weights
        )
        self._embedding = target.embedding
        if "embed_tokens.weight" in weights or size != target.head.inputs:
            self._embedding = weights.embedding("embed_tokens", vocab, size)
        self._token_norm = block.add_norm("input_layernorm", size, eps)
        self._hidden_norm = block.add_norm("hidden_norm", size, eps)
        self._attention: Attention = layers.attention(block / "self_attn", 0, inputs=2 * size)
        self._mlp_norm = block.add_norm("post_attention_layernorm", size, eps)
        self._mlp = layers.mlp(block / "mlp")
        self._norm = weights.add_norm("norm", size, eps)
        self._columns, outputs = None, vocab
        if "d2t" in weights:  # the distance from each of its tokens to the target's
            distances = checkpoint.read("d2t", checkpoint.shape("d2t")[:1])
            token_ids, outputs = distances + torch.arange(len(distances)), len(distances)
            self._columns = checkpoint.columns(token_ids, vocab).to(self._backend.device)
        has_head = "lm_head.weight" in weights or "d2t" in weights or size != target.head.inputs
        self._head = weights.linear(size, {"lm_head": outputs}) if has_head else target.head
        self.caches = self._attention.caches
        self.digest = checkpoint.finish("t2d")

    def fuse(self, features: Tensor) -> Tensor:
        return self._fc(features)

    def forward(self, hidden: Tensor, next_ids: Tensor, batch: Batch) -> Tensor:
        backend = self._backend
        residual = backend.join([hidden], is_residual=True)
        normed = self._hidden_norm(residual, None)
        if self._keeps_normed:
            residual = backend.join([normed], is_residual=True)
        x = backend.join([self._token_norm(self._embedding.lookup(next_ids), None), normed])
        backend.add(residual, self._mlp(self._mlp_norm(residual, self._attention(x, batch))))
        return backend.join([residual])

    def logits(self, hidden: Tensor) -> Tensor:
        backend = self._backend
        logits = self._head(self._norm(backend.join([hidden], is_residual=True), None))
        return logits if self._columns is None else backend.drafting.spread(logits, self._columns)


def usual_taps(depth: int) -> tuple[int, ...]:
    """The layers whose inputs EAGLE-3 reads, unless its config names others."""
    return 2, depth // 2, depth - 3


def _taps(options: _Options, depth: int, name: str) -> tuple[int, ...]:
    nested = (options.eagle_config or options).eagle_aux_hidden_state_layer_ids or ()
    nested = tuple(layer + 1 for layer in nested)  # SpecForge names those whose outputs are read
    taps = options.eagle_aux_hidden_state_layer_ids or nested or usual_taps(depth)
    if not all(0 <= tap < depth for tap in taps):
        raise SetupError(
            f"The draft head {name!r} does not fit this model: it reads the inputs of the layers "
            f"{list(taps)}, and the model has {depth}."
        )
    return taps
