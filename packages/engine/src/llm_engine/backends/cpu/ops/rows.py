"""Launches the C++ kernels that look up, copy, add or scale rows."""

from collections.abc import Sequence

from torch import Tensor

from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.cpu.packing import Panels
from llm_engine.backends.ops import rows as ops
from llm_engine.backends.parameters import Matrix


@ops.embed.register("cpu")
def embed(backend: CpuBackend, ids: Tensor, table: Matrix) -> Tensor:
    out = backend.launcher.activations(ids, table.inputs)
    assert isinstance(table, Panels)
    backend.launcher.launch("embed", ids, out=out, ids=ids, **table.arguments())
    return out


@ops.gather.register("cpu")
def gather(backend: CpuBackend, x: Tensor, indices: Tensor) -> Tensor:
    out = backend.launcher.activations(indices, x.shape[1])
    backend.launcher.launch("gather", indices, out=out, x=x, indices=indices)
    return out


@ops.put.register("cpu")
def put(backend: CpuBackend, into: Tensor, x: Tensor, indices: Tensor | None = None) -> None:
    if into.shape[1] != x.shape[1]:
        raise ValueError(f"cannot put rows of {x.shape[1]} into rows of {into.shape[1]}")
    backend.launcher.launch("put", x, out=into, x=x, indices=indices)


@ops.join.register("cpu")
def join(backend: CpuBackend, parts: Sequence[Tensor], is_residual: bool = False) -> Tensor:
    widths = [part.shape[1] for part in parts]
    out = backend.launcher.activations(parts[0], sum(widths))
    for into, part in zip(out.split(widths, dim=1), parts, strict=True):
        backend.put(into, part)
    return out


@ops.add.register("cpu")
def add(backend: CpuBackend, residual: Tensor, update: Tensor) -> None:
    backend.launcher.launch("add", residual, residual=residual, update=update)


@ops.scale.register("cpu")
def scale(backend: CpuBackend, x: Tensor, factor: float) -> None:
    backend.launcher.launch("scale", x, x=x, factor=factor)
