"""FP4: two E2M1 codes to a byte, low half first, with a byte of scale for each 16 or 32 inputs."""

import torch
from torch import Tensor

from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.stored import QuantizedModule, count


def read_fp4(
    module: QuantizedModule,
    coding: Coding,
    codes: str,
    scales: str = "weight_scale",
    factors: Tensor | None = None,
) -> Quantized:
    """Read the wanted part from the tensors `codes` and `scales`.

    `factors` are NVFP4's second level of scales, as `row_factors` gives them.
    """
    size, rows, wanted = coding.group, module.rows, module.columns
    groups, rest = divmod(module.inputs, size)
    if rest:
        raise module.damage(codes, f"cannot hold {module.inputs} inputs in groups of {size}")
    own, each = range(wanted.start // size, count(wanted.stop, size)), size // 2
    if len(module.shape(codes) or ()) == 3:  # a group's bytes have their own axis
        pairs = module.read(codes, [torch.uint8], (module.outputs, groups, each), rows, own)
    else:
        part = range(own.start * each, own.stop * each)
        pairs = module.read(codes, [torch.uint8], (module.outputs, groups * each), rows, part)
    words = pairs.flatten(1).short()
    unpacked = words.bitwise_or_(words << 4).bitwise_and_(0x0F0F).view(torch.int8)
    dtypes = [torch.float8_e4m3fn] if coding is Coding.NVFP4 else [torch.uint8]
    values = module.scales(scales, (module.outputs, groups), rows, own, dtypes=dtypes)
    first = own.start * size
    whole = Quantized.of_blocks(coding, unpacked, values, factors)
    return whole.cut(range(wanted.start - first, wanted.stop - first))


def row_factors(module: QuantizedModule, tensor: str, *, divides: bool = False) -> Tensor:
    """[rows, 1]: from one number for the matrix, or one each for its fused gate and up."""
    shape = module.shape(tensor) or ()
    halves = 2 if module.stack is not None and shape in ((2,), (2, 1)) else 1
    block = module.outputs // halves, module.inputs
    values = module.scales(tensor, module.grid(tensor, block))
    if divides and not (values := 1 / values).isfinite().all():
        raise module.damage(tensor, "is zero, and weights are divided by it")
    return module.by_row(values, block)
