"""MXFP4 as gpt-oss has it: stacks of experts as `_blocks` and `_scales`, and nothing else."""

from dataclasses import replace
from typing import Any

from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.format import QuantizationConfig, Target
from llm_engine.models.quantization.fp4 import read_fp4
from llm_engine.models.quantization.stored import QuantizedModule


class Mxfp4(QuantizationConfig):
    """Reads checkpoints whose `quant_method` is mxfp4."""

    method, aliases, marks = "mxfp4", ("gpt_oss_mxfp4",), ("blocks", "scales")

    def __init__(self, config: dict[str, Any]) -> None:
        self.set_targets([Target.of(["experts"], Coding.MXFP4)])

    def read(self, module: QuantizedModule) -> Quantized:
        return read_fp4(replace(module, is_transposed=False), Coding.MXFP4, "blocks", "scales")
