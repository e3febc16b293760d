"""Qwen2.5-VL: Qwen2 with rotary places along three axes, behind an encoder of any size of image."""

from torch import Tensor

from llm_engine.backends.buffers import Batch
from llm_engine.layers.mrope import MRope
from llm_engine.models.base import Size
from llm_engine.models.qwen2 import Qwen2, Qwen2Config
from llm_engine.models.qwen_vision import ClipColours, Qwen2VisionConfig, Qwen2VlEncoder
from llm_engine.models.weights import Weights


class Qwen2VlConfig(Qwen2Config, kw_only=True):
    """The keys of a Qwen2.5-VL config.json."""

    vision_config: Qwen2VisionConfig
    preprocessor: ClipColours
    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    max_window_layers: int = 80
    rope_theta: float = 1e6


class Qwen2Vl(Qwen2):
    """Qwen2 with M-RoPE and an image encoder."""

    config_type = Qwen2VlConfig

    def __init__(self, config: Qwen2VlConfig, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights, max_model_len)
        visual = weights.whole().find("merger.ln_q.weight", "visual", "model.visual")
        self.images = Qwen2VlEncoder(
            config.vision_config, config.preprocessor, visual, config.hidden_size
        )
        sections = config.rope.mrope_section or (16, 24, 24)
        self._mrope = MRope.in_runs(weights.backend, self.rotary, sections)

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(self._mrope(batch))
