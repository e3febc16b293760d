"""The ops in plain torch, on any device: slow, obvious, and the oracle for every kernel."""

import copy
import math

import torch
from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.backends.host import lazy_zeros
from llm_engine.backends.ops.packed import pack_quantized
from llm_engine.backends.parameters import Activation, Matrix
from llm_engine.backends.quantized import Quantized
from llm_engine.backends.reference.drafting import ReferenceDraftOps
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings


class ReferenceBackend(Backend, name="reference"):
    """Runs each op's reference. Weights and KV keep their formats, and all arithmetic is fp32."""

    drafting = ReferenceDraftOps()
    has_fp8_kv = has_kv_scales = has_attention_variants = True

    def __init__(self, settings: EngineSettings, dtype: torch.dtype) -> None:
        super().__init__(settings, dtype)
        try:
            self.device = torch.device("cpu" if settings.device == "auto" else settings.device)
            torch.zeros(1, device=self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise SetupError(f"Cannot use the device {settings.device!r}: {cause}") from None
        self.identity = f"reference on {self.device.type}"

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return super().free_memory()

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if self.device.type == "cpu":
            return lazy_zeros(*shape, dtype=dtype)
        return super().zeros(*shape, dtype=dtype)

    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix:
        outputs, inputs = weight.shape[-2:]
        return Matrix(
            weight.to(self.device, self.dtype, copy=True),
            None if bias is None else bias.to(self.device, torch.float32, copy=True),
            activation,
            inputs,
            outputs // 2 if activation.is_gated else outputs,
            math.prod(weight.shape[:-2]),
        )

    def pack_quantized(
        self, weight: Quantized, bias: Tensor | None, activation: Activation
    ) -> Matrix:
        return pack_quantized(weight, bias, activation, self.device)

    def pack_router(self, weight: Tensor) -> Matrix:
        wide = copy.copy(self)  # through `pack`, since a subclass may have a layout of its own
        wide.dtype = self.router_dtype(weight)
        return wide.pack(weight, None, Activation.NONE)
