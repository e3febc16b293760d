"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from llm_engine.models.base import Size
from llm_engine.models.deepseek import DeepseekV3, MlpTypesConfig


class Glm4MoeLiteConfig(MlpTypesConfig, kw_only=True):
    """The keys of a GLM-4.7-Flash config.json."""

    max_position_embeddings: Size = 202752
    rms_norm_eps: float = 1e-5
    num_key_value_heads: Size | None = 20
    first_k_dense_replace: int = 1
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: float = 1.8


class Glm4MoeLite(DeepseekV3):
    """DeepSeek-V3 under GLM's config."""

    config_type = Glm4MoeLiteConfig
