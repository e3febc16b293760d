"""FP8 in e4m3, with a scale for the tensor, for each output, or for each block."""

import math
from typing import Annotated, Any

import msgspec

from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.format import QuantizationConfig, bits_per_weight
from llm_engine.models.quantization.stored import QuantizedModule, count

_Side = Annotated[int, msgspec.Meta(ge=1)]
_USUAL_BLOCK = 128, 128  # transformers' default


class _Config(msgspec.Struct):
    weight_block_size: tuple[_Side, _Side] | None = None
    fmt: str = "e4m3"
    expert_dtype: str | None = None
    store_dtype: str | None = None  # MiMo's name for the same
    weight_scale_semantics: str | None = None


class Fp8(QuantizationConfig):
    """Reads checkpoints whose `quant_method` is fp8."""

    # Both are multiplied by: the second is the inverse of what the weights were multiplied by.
    method, marks = "fp8", ("weight_scale", "weight_scale_inv")

    def __init__(self, config: dict[str, Any]) -> None:
        own = self.parse(config, _Config)
        if own.fmt not in ("e4m3", "float8_e4m3fn"):
            raise self.refusal(f"{own.fmt} weights", "one in e4m3")
        if (experts := own.expert_dtype or own.store_dtype) not in (None, "fp8"):
            raise self.refusal(f"{experts} experts", "one whose experts are in fp8")
        if own.weight_scale_semantics:  # GPTQModel's scales have the same names, and are divided by
            raise self.refusal("GPTQModel's weight_scale_semantics", "another export")
        self._block = own.weight_block_size
        self.bits, self.nearest = bits_per_weight(8, self._block and self._block[1], False), "fp8"

    def read(self, module: QuantizedModule) -> Quantized:
        return read_fp8(module, self._block)


def read_fp8(module: QuantizedModule, block: tuple[int, int] | None) -> Quantized:
    """Read the wanted part. With no `block` from the config, the scales' shape tells it."""
    name, shape = next((n, s) for n in Fp8.marks if (s := module.shape(n)) is not None)
    has_blocks = len(shape) == 4 or (len(shape) == 2 and shape[1] > 1)
    rows = module.outputs if math.prod(shape) == 1 else 1
    block = block or (_USUAL_BLOCK if has_blocks else (rows, module.inputs))
    grid, run = module.grid(name, block), _run(module.outputs, block[0], shape)
    if len(shape) == 4:  # ModelOpt keeps the axes that it reduced
        grid = count(module.outputs, block[0]), 1, count(module.inputs, block[1]), 1
    elif run < module.outputs:
        grid = shape[0], *grid[1:]
    scales = module.by_row(module.scales(name, grid), block, run)
    codes = module.unpacked(Coding.FP8)
    return Quantized.of(Coding.FP8, codes, scales, None, module.groups(block[1]))


def _run(outputs: int, height: int, scales: tuple[int, ...]) -> int:
    """The rows after which blocks start anew: all, unless only a shorter run gives these scales.

    MiMo's keys were quantized head by head, and a head of 192 rows has two blocks.
    """
    if len(scales) != 2 or scales[0] <= count(outputs, height):
        return outputs
    runs = (run for run in range(height + 1, outputs) if outputs % run == 0)
    fitting = [run for run in runs if outputs // run * count(run, height) == scales[0]]
    return fitting[0] if len(fitting) == 1 else outputs
