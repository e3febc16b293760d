"""Qwen3.5 and later: Qwen3-Next with its projections stored apart, and Qwen3-VL's images."""

from typing import ClassVar

from llm_engine.layers.basic import Linears
from llm_engine.layers.sharding import Split, side_by_side
from llm_engine.models.base import Size
from llm_engine.models.qwen3_next import Qwen3Next, Qwen3NextConfig
from llm_engine.models.qwen3_vl import Qwen3Vl
from llm_engine.models.qwen_vision import ClipColours, Qwen35VisionConfig
from llm_engine.models.weights import Weights


class _Config(Qwen3NextConfig, kw_only=True):
    vision_config: Qwen35VisionConfig | None = None
    preprocessor: ClipColours = ClipColours()


class Qwen35Config(_Config, kw_only=True):
    """The keys of a Qwen3.5 config.json, or of its `text_config`."""

    intermediate_size: Size = 12288
    num_key_value_heads: Size | None = 4

    def has_experts(self, layer: int) -> bool:
        return False


class Qwen35MoeConfig(_Config, kw_only=True):
    """The keys of a Qwen3.5-MoE config.json, or of its `text_config`."""

    num_experts: Size = 256
    num_experts_per_tok: Size = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.norm_topk_prob:  # transformers normalizes all the same
            raise ValueError("norm_topk_prob cannot be false")

    def has_experts(self, layer: int) -> bool:
        return True


class Qwen35(Qwen3Vl, Qwen3Next):
    """Qwen3.5 without experts."""

    config_type: ClassVar[type[Qwen3NextConfig]] = Qwen35Config
    usual_sections = 11, 11, 10

    def delta_inputs(self, weights: Weights, heads: Split, key_heads: Split) -> Linears:
        config = self.config
        keys = key_heads.times(config.linear_key_head_dim)
        values = heads.times(config.linear_value_head_dim)
        sizes = {
            "qkv": 2 * keys.total + values.total,
            "z": values.total,
            "a": heads.total,
            "b": heads.total,
        }
        modules = [{f"in_proj_{name}": size} for name, size in sizes.items()]
        rows = side_by_side(keys, keys, values, values, heads, heads)
        return weights.linears(
            config.hidden_size, modules, rows, unrounded=("in_proj_a", "in_proj_b")
        )


class Qwen35Moe(Qwen35):
    """Qwen3.5 with a mixture of experts in every layer."""

    config_type = Qwen35MoeConfig
