"""Random weights in the block formats: MXFP4, NVFP4 and GGUF's types."""

import torch

from llm_engine.backends.quantized import Coding, Quantized

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The range of the codes, the group, and the range of the scales if they are integers.
FORMATS = {
    Coding.MXFP4: ((0, 16), 32, None),
    Coding.NVFP4: ((0, 16), 16, None),
    Coding.Q8_0: ((-128, 128), 32, None),
    Coding.Q4_0: ((-8, 8), 32, None),
    Coding.Q5_0: ((-16, 16), 32, None),
    Coding.Q4_K: ((0, 16), 32, (0, 64)),
    Coding.Q5_K: ((0, 32), 32, (0, 64)),
    Coding.Q6_K: ((-32, 32), 16, (-128, 128)),
}


def block_weight(coding, outputs, inputs):
    """A `Quantized` with codes and scales of the whole range, and the float32 that it stands for.

    Any number of inputs will do: it is the start of a row of whole super-blocks.
    """
    (low, high), group, integers = FORMATS[coding]
    columns = -(-inputs // 256) * 256
    codes = torch.randint(low, high, (outputs, columns), dtype=torch.int8)
    values, shape, levels = codes.float(), (outputs, columns // group), {}
    if coding in (Coding.MXFP4, Coding.NVFP4):
        values = FP4_VALUES[codes.long() % 8] * torch.where(codes < 8, 1, -1)
    if coding is Coding.MXFP4:
        scales = 2.0 ** torch.randint(-9, -4, shape)
    elif coding is Coding.NVFP4:
        scales = torch.randint(127, shape, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        levels["super_scales"] = (torch.rand(outputs, 1) + 0.5) / 448 / 16
    elif integers is None:
        scales = ((torch.rand(shape) - 0.3) / high / 4).half().float()
    else:
        scales = torch.randint(*integers, shape).float()
        supers = (torch.rand(2, outputs, columns // 256) + 0.2) / integers[1] / 4
        levels["super_scales"] = (supers[0] / high).half().float()
        if low == 0:
            levels["minimums"] = torch.randint(*integers, shape).float()
            levels["super_minimums"] = (supers[1] / 2).half().float()

    def spread(tensor):
        return tensor.repeat_interleave(columns // tensor.shape[1], 1)

    plain = values * (spread(scales) * spread(levels.get("super_scales", torch.ones(1, 1))))
    if "minimums" in levels:
        plain -= spread(levels["minimums"]) * spread(levels["super_minimums"])
    weight = Quantized.of_blocks(coding, codes, scales, **levels)
    return weight.cut(range(inputs)), plain[:, :inputs]
