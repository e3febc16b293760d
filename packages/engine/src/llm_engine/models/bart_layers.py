"""The parts of a layer that BART and Whisper store alike. Each puts its own norms between them."""

from collections.abc import Collection
from dataclasses import dataclass

from llm_engine.backends.buffers import AttentionShape
from llm_engine.layers.basic import AddNorm
from llm_engine.layers.cross_attention import CrossAttention
from llm_engine.layers.decoder import Block
from llm_engine.models.activations import Gelu, gelu
from llm_engine.models.encoder_decoder import cross_attention
from llm_engine.models.weights import Weights

EPS = 1e-5  # of every norm
_MODULES = "q_proj", "k_proj", "v_proj", "out_proj"


@dataclass(frozen=True)
class BartLayers:
    """Builds the layers of one stack: the encoder's or the decoder's."""

    size: int
    heads: int
    inner: int  # of the MLP
    activation: Gelu
    biased: Collection[str] = _MODULES  # of attention's modules

    @property
    def shape(self) -> AttentionShape:
        size = self.size // self.heads
        return AttentionShape(self.heads, self.heads, size, size**-0.5)

    def block(self, layer: Weights, attention_norm: AddNorm, mlp_norm: AddNorm) -> Block:
        size, biases = self.size, (self.biased, True)
        qkv, output = dict.fromkeys(_MODULES[:3], size), {_MODULES[3]: size}
        return Block(
            attention_norm,
            (layer / "self_attn").attention(0, self.shape, size, qkv, output, biases=biases),
            mlp_norm,
            layer.mlp(size, {"fc1": self.inner}, "fc2", gelu(self.activation), bias=True),
        )

    def cross(self, layer: Weights) -> CrossAttention:
        return cross_attention(layer / "encoder_attn", self.shape, self.size, _MODULES, self.biased)
