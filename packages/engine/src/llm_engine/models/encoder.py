"""What the families that have only an encoder share."""

from llm_engine.backends.buffers import AttentionShape
from llm_engine.layers.mixer import Cache
from llm_engine.models.base import Model, ModelConfig, Size


class EncoderConfig(ModelConfig, kw_only=True):
    """The keys that every encoder's config.json has."""

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    is_decoder: bool = False

    def __post_init__(self) -> None:
        if self.is_decoder or self.is_causal:
            raise ValueError("is_decoder and is_causal cannot be true")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    def attention_shape(self, window: int | None = None) -> AttentionShape:
        heads = self.num_attention_heads
        size = self.hidden_size // heads
        return AttentionShape(heads, heads, size, size**-0.5, window)


class Encoder(Model):
    """A model that attends both ways, and has no output head."""

    is_causal = False

    @property
    def caches(self) -> list[Cache]:
        """Layers of one index use one cache in turn, since a prompt is taken whole."""
        by_index = {block.attention.index: block.caches[0] for block in self.decoder.blocks}
        return [by_index[index] for index in range(len(by_index))]
