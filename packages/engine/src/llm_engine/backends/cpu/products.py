"""Chooses the arithmetic of the cpu backend's products."""

from enum import Enum

import torch

from llm_engine.backends.cpu.formats import BFloatPairs
from llm_engine.backends.cpu.native import Kernels
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings


class Products(Enum):
    """What unquantized weights multiply."""

    INT16 = "int16"
    BF16 = "bf16"
    FP32 = "fp32"


def choose_products(settings: EngineSettings, dtype: torch.dtype, kernels: Kernels) -> Products:
    """Returns the fastest products, or those asked for. Raises `SetupError` if it cannot."""
    has_bf16 = kernels.has_format(BFloatPairs.name)
    if settings.bf16_products:
        if settings.fp32_products:
            raise SetupError("Give either --bf16-products or --fp32-products, and not both.")
        if not has_bf16:
            raise SetupError(
                f"--bf16-products needs AVX-512 BF16 or bfdot, and this CPU runs {kernels.isa}."
            )
        if dtype != torch.bfloat16:
            raise SetupError("--bf16-products needs bfloat16 weights. Add --dtype bfloat16.")
        return Products.BF16
    if settings.fp32_products or dtype == torch.float32:
        return Products.FP32
    fastest = Products(kernels.fastest_products)
    return Products.FP32 if fastest is Products.BF16 and dtype != torch.bfloat16 else fastest
