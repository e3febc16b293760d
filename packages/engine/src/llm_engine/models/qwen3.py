"""Qwen3: Llama with a norm on each query and key head."""

from llm_engine.backends.contract import Norm
from llm_engine.models.base import Size
from llm_engine.models.llama import Llama
from llm_engine.models.qwen2 import Qwen2Config
from llm_engine.models.weights import Weights


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Size | None = 128


class Qwen3(Llama):
    config_type = Qwen3Config

    def head_norms(self, weights: Weights) -> tuple[Norm, Norm]:
        size, eps = self.config.head_size, self.config.rms_norm_eps
        return weights.norm("q_norm", size, eps), weights.norm("k_norm", size, eps)
