"""Launches the C++ kernels of gates."""

from torch import Tensor

from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import gates as ops


@ops.output_gate.register("cpu")
def output_gate(backend: CpuBackend, x: Tensor, gate: Tensor, is_softplus: bool = False) -> None:
    backend.launcher.launch("output_gate", x, x=x, gate=gate, is_softplus=is_softplus)


@ops.soft_cap.register("cpu")
def soft_cap(backend: CpuBackend, x: Tensor, cap: float) -> None:
    backend.launcher.launch("soft_cap", x, x=x, cap=cap)


@ops.gated_norm.register("cpu")
def gated_norm(backend: CpuBackend, x: Tensor, gate: Tensor, norm: ops.GatedNorm) -> Tensor:
    out = backend.launcher.activations(x, x.shape[1])
    backend.launcher.launch("gated_norm", x, norm, out=out, x=x, gate=gate)
    return out
