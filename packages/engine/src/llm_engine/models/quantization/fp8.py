"""FP8 in e4m3, with a scale for the tensor, for each output, or for each block."""

import math
from typing import Annotated, Any

import msgspec

from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.format import QuantizationConfig, bits_per_weight
from llm_engine.models.quantization.stored import QuantizedModule

_Side = Annotated[int, msgspec.Meta(ge=1)]
_USUAL_BLOCK = 128, 128  # transformers' default


class _Config(msgspec.Struct):
    weight_block_size: tuple[_Side, _Side] | None = None
    fmt: str = "e4m3"
    expert_dtype: str | None = None
    weight_scale_semantics: str | None = None


class Fp8(QuantizationConfig):
    """Reads checkpoints whose `quant_method` is fp8."""

    # Both are multiplied by: the second is the inverse of what the weights were multiplied by.
    method, marks = "fp8", ("weight_scale", "weight_scale_inv")

    def __init__(self, config: dict[str, Any]) -> None:
        own = self.parse(config, _Config)
        if own.fmt not in ("e4m3", "float8_e4m3fn"):
            raise self.refusal(f"{own.fmt} weights", "one in e4m3")
        if own.expert_dtype not in (None, "fp8"):
            raise self.refusal(f"{own.expert_dtype} experts", "one whose experts are in fp8")
        if own.weight_scale_semantics:  # GPTQModel's scales have the same names, and are divided by
            raise self.refusal("GPTQModel's weight_scale_semantics", "another export")
        self._block = own.weight_block_size
        self.bits, self.nearest = bits_per_weight(8, self._block and self._block[1], False), "fp8"

    def read(self, module: QuantizedModule) -> Quantized:
        name, shape = next((n, s) for n in self.marks if (s := module.shape(n)) is not None)
        rows = module.outputs if math.prod(shape) == 1 else 1
        has_blocks = len(shape) == 2 and shape[1] > 1
        block = self._block or (_USUAL_BLOCK if has_blocks else (rows, module.inputs))
        scales = module.by_row(module.scales(name, module.grid(name, block)), block)
        codes = module.unpacked(Coding.FP8)
        return Quantized.of(Coding.FP8, codes, scales, None, module.groups(block[1]))
