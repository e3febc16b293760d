"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 whose attention is sparse."""

from typing import Literal

from llm_engine.backends.ops.sparse import Indexing
from llm_engine.layers.attention import LatentAttention
from llm_engine.layers.mixer import Mixer
from llm_engine.layers.sparse_attention import Choice, Indexer, SparseAttention
from llm_engine.models.base import Size
from llm_engine.models.deepseek import DeepseekV3, MlpTypesConfig
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError

_KEY_NORM_EPS = 1e-6
IndexerType = Literal["full", "shared"]


class DeepseekV32Config(MlpTypesConfig, kw_only=True):
    """The keys of a DeepSeek-V3.2 config.json."""

    max_position_embeddings: Size = 163840
    num_key_value_heads: Size | None = 128
    head_dim: Size | None = 64
    q_lora_rank: Size = 1536
    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64
    indexer_rope_interleave: bool | None = None  # transformers goes by the family alone

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.indexer_rope_interleave not in (None, self.interleaves_indexer):
            given = str(self.indexer_rope_interleave).lower()
            raise ValueError(f"indexer_rope_interleave cannot be {given}")
        if not self.head_size <= self.index_head_dim <= self.kv_lora_rank + self.head_size:
            raise ValueError(
                "index_head_dim must be from qk_rope_head_dim to that plus kv_lora_rank"
            )

    @property
    def interleaves_indexer(self) -> bool:
        return False

    def has_indexer(self, layer: int) -> bool:
        return True

    def can_begin_stage(self, layer: int) -> bool:
        return self.has_indexer(layer)


class GlmMoeDsaConfig(DeepseekV32Config, kw_only=True):
    """The keys of a GLM-5 config.json. Three of them can say which layers reuse a choice."""

    max_position_embeddings: Size = 202752
    rms_norm_eps: float = 1e-5
    num_key_value_heads: Size | None = 64
    q_lora_rank: Size = 2048
    n_group: Size | None = 1
    topk_group: Size | None = 1
    index_n_heads: Size = 32
    indexer_types: list[IndexerType] | None = None
    index_topk_pattern: str | list[IndexerType] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if (types := self.indexer_types or self.index_topk_pattern) is not None:
            key = "indexer_types" if self.indexer_types else "index_topk_pattern"
            if len(types) != self.num_hidden_layers or {*types} - {"full", "shared", "F", "S"}:
                raise ValueError(f"{key} must say full (F) or shared (S) for each layer")
        if not self.has_indexer(0):
            raise ValueError("by indexer_types, the first layer reuses a choice that none has made")

    @property
    def interleaves_indexer(self) -> bool:
        return True

    def has_indexer(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:  # the MTP head
            return True
        if types := self.indexer_types or self.index_topk_pattern:
            return types[layer] in ("full", "F")
        return max(layer - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0


class DeepseekV32(DeepseekV3):
    """DeepSeek-V3 in which each token attends only to the positions that an indexer chooses."""

    config_type = DeepseekV32Config
    config: DeepseekV32Config

    def __init__(self, config: DeepseekV32Config, weights: Weights, max_model_len: int) -> None:
        if weights.shard.context.size > 1:
            raise SetupError(
                "--decode-context-parallel-size divides a sequence by position, and this model's "
                "sparse attention chooses among all of them. Use --tensor-parallel-size alone."
            )
        self._choice = Choice()
        super().__init__(config, weights, max_model_len)

    def mixer(self, block: Weights, index: int) -> Mixer:
        config, dense = self.config, super().mixer(block, index)
        assert isinstance(dense, LatentAttention)
        stage = block.shard.layers or range(config.num_hidden_layers)
        indexer = None
        if config.has_indexer(index):
            later = [i for i in range(index + 1, stage.stop) if config.has_indexer(i)]
            indexer = self.indexer(block / "self_attn.indexer", [index, *later], dense.shape.width)
        is_reused = not config.has_indexer(index + 1)
        return SparseAttention(
            block.backend, index, dense, indexer, config.index_topk, self._choice, is_reused
        )

    def indexer(self, weights: Weights, layers: list[int], cache_width: int) -> Indexer:
        """Build the indexer of the first of `layers`, which are this stage's last that have one.

        Caches are filled from the last layer back. So the last stage has the very caches that the
        whole model has there, and the layout of the pool can go by those.
        """
        config, exact = self.config, weights.unrounded()  # a small error chooses other positions
        heads, size = config.index_n_heads, config.index_head_dim
        place = (len(layers) - 1) % (cache_width // size)
        return Indexer(
            exact.linear(config.q_lora_rank, {"wq_b": heads * size}),
            exact.linear(config.hidden_size, {"wk": size}),
            weights.add_norm("k_norm", size, _KEY_NORM_EPS, layer_norm=True),
            weights.router(config.hidden_size, "weights_proj", heads),
            Indexing(config.index_topk, size, config.interleaves_indexer, place),
            ahead=layers[place] - layers[0],
        )


class GlmMoeDsa(DeepseekV32):
    """DeepSeek-V3.2 in which a layer may reuse the choice of the layer before."""

    config_type = GlmMoeDsaConfig
