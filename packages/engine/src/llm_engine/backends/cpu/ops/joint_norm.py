"""Launches the C++ kernels of the norms over all heads."""

from torch import Tensor

from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops import joint_norm as ops


@ops.mean_squares.register("cpu")
def mean_squares(backend: CpuBackend, qkv: Tensor, norm: ops.JointNorm) -> Tensor:
    out = backend.launcher.activations(qkv, 2)
    backend.launcher.launch("mean_squares", qkv, norm, out=out, qkv=qkv)
    return out


@ops.joint_norm.register("cpu")
def joint_norm(backend: CpuBackend, qkv: Tensor, squares: Tensor, norm: ops.JointNorm) -> None:
    backend.launcher.launch("joint_norm", qkv, norm, qkv=qkv, squares=squares)
