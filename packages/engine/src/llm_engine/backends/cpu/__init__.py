"""The backend of C++ kernels, with fp32 arithmetic. Its results never depend on the batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache, SlotState
from llm_engine.backends.contract import Activation, Backend, Download, Graph, Matrix, Norm
from llm_engine.backends.cpu.native import Kernels, Launches, Stream, Value
from llm_engine.backends.cpu.packing import Packer
from llm_engine.backends.cpu.recording import Recording
from llm_engine.backends.host import lazy_zeros, usable_cores
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings

__all__ = ["CpuBackend"]

_MOST_QUEUED_BYTES = 2**24


class CpuBackend(Backend):
    device = torch.device("cpu")

    def __init__(self, settings: EngineSettings, dtype: torch.dtype) -> None:
        super().__init__(settings, dtype)
        if settings.device not in ("auto", "cpu"):
            raise SetupError(f"The cpu backend cannot run on the device {settings.device!r}.")
        self._kernels = Kernels()
        self._stream = Stream(self._kernels, settings.threads or usable_cores())
        self._queued_bytes = 0
        self._packer = Packer(self._kernels.lanes, dtype)
        self._recording: Recording | None = None
        self.identity = f"cpu ({self._kernels.isa})"

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return lazy_zeros(*shape, dtype=dtype)

    def allocate_kv(self, shape: AttentionShape, blocks: int, block_size: int) -> Tensor:
        if shape.head_size % 16:
            raise SetupError(
                f"The cpu backend needs a head size that is a multiple of 16, not "
                f"{shape.head_size}. Use --backend reference."
            )
        return super().allocate_kv(shape, blocks, block_size)

    def write(self, into: Tensor, values: NDArray[Any], rows: NDArray[Any] | None = None) -> None:
        indices = None if rows is None else torch.from_numpy(rows.astype(np.int64))
        self._copy(into, self.upload(values), indices)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            self._copy(copy, tensor, None)
        ticket = self._stream.last_ticket

        def wait() -> list[NDArray[Any]]:
            self._stream.wait(ticket)
            self._queued_bytes = 0
            return [copy.numpy() for copy in copies]

        return wait

    def synchronize(self) -> None:
        self._stream.wait(self._stream.last_ticket)
        self._queued_bytes = 0

    def read_blocks(self, pools: Sequence[Tensor], blocks: list[int], into: NDArray[Any]) -> None:
        for depth, pool in enumerate(pools):  # torch would wake its threads, on the kernels' cores
            into[:, depth] = pool.numpy()[blocks]

    def write_blocks(self, pools: Sequence[Tensor], blocks: list[int], data: NDArray[Any]) -> None:
        for depth, pool in enumerate(pools):
            pool.numpy()[blocks] = data[:, depth]

    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix:
        return self._packer.pack(weight, bias, activation)

    def capture(self, step: Callable[[Batch], tuple[Tensor, ...]], batch: Batch) -> Graph:
        self._recording = recording = Recording(self._kernels, batch)
        try:
            with recording:
                results = step(batch)
        finally:
            self._recording = None

        def replay(tokens: int, sequences: int) -> tuple[Tensor, ...]:
            self._stream.submit(recording.launches)
            return results

        return replay

    def prepare(self, batch: Batch, state: SlotState) -> None:
        self._launch(
            "prepare", batch.slots, tokens=state.tokens, computed=state.computed, **_of(batch)
        )

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        out = self._activations(ids, table.inputs)
        self._launch("embed", ids, out=out, ids=ids, panels=table.weight)
        return out

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self._activations(indices, x.shape[1])
        self._launch("gather", indices, out=out, x=x, indices=indices)
        return out

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out = self._activations(residual, len(norm.weight))
        self._launch("norm", residual, out=out, residual=residual, update=update, **vars(norm))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.shape[1] != matrix.inputs:
            raise ValueError(f"x has {x.shape[1]} features, but the matrix takes {matrix.inputs}")
        out = self._activations(x, matrix.outputs)
        self._launch(
            "linear",
            x,
            out=out,
            x=x,
            panels=matrix.weight,
            bias=matrix.bias,
            activation=matrix.activation,
        )
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: LayerCache,
        rotary: Tensor | None,
        norms: tuple[Norm, Norm] | None,
    ) -> Tensor:
        self._launch(
            "rotate_and_store",
            qkv,
            qkv=qkv,
            rotary=rotary,
            query_norm=norms and norms[0].weight,
            key_norm=norms and norms[1].weight,
            eps=norms and norms[0].eps,
            **_of(batch, cache, cache.shape),
        )
        return qkv

    def attention(self, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        out = self._activations(queries, cache.shape.heads * cache.shape.head_size)
        self._launch(
            "attention", batch.slots, out=out, qkv=queries, **_of(batch, cache, cache.shape)
        )
        return out

    def restrict(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        self._launch("restrict", rows, logits=logits, rows=rows, allowed=allowed)

    def sample(self, logits: Tensor, slots: Tensor, state: SlotState) -> Tensor:
        out = self._allocate(slots, 1, torch.int32)
        self._launch("sample", slots, out=out, logits=logits, slots=slots, **_of(state))
        return out

    def logprobs(self, logits: Tensor, targets: Tensor, width: int) -> tuple[Tensor, ...]:
        rows = len(targets)
        columns = {
            "chosen": torch.empty(rows, dtype=torch.float32),
            "ranks": torch.empty(rows, dtype=torch.int32),
            "top_ids": torch.empty(rows, width, dtype=torch.int32),
            "top": torch.empty(rows, width, dtype=torch.float32),
        }
        self._launch("logprobs", targets, logits=logits, targets=targets, **columns)
        return tuple(columns.values())

    def _copy(self, out: Tensor, x: Tensor, indices: Tensor | None) -> None:
        if (out.dtype, out.shape[1:]) != (x.dtype, x.shape[1:]):
            raise ValueError(f"cannot copy {x.dtype} {x.shape} to {out.dtype} {out.shape}")
        if x.numel():
            out, x = (t.view(len(t), -1).view(torch.uint8) for t in (out, x))
            self._launch("copy", x, out=out, x=x, indices=indices)

    def _activations(self, rows_of: Tensor, features: int) -> Tensor:
        # Rows are an odd number of cache lines apart, or a tile's would compete for one cache set.
        stride = (-(-features // 16) | 1) * 16
        return self._allocate(rows_of, stride, torch.float32).view(-1, stride)[:, :features]

    def _allocate(self, rows_of: Tensor, per_row: int, dtype: torch.dtype) -> Tensor:
        if self._recording is not None:
            return self._recording.allocate(len(rows_of) * per_row, dtype, rows_of)
        # A queued op keeps its tensors alive, so do not get far ahead of the threads.
        if self._queued_bytes > _MOST_QUEUED_BYTES:
            self.synchronize()
        self._queued_bytes += len(rows_of) * per_row * dtype.itemsize
        return torch.empty(len(rows_of) * per_row, dtype=dtype)

    def _launch(self, op: str, rows_of: Tensor, /, **arguments: Value) -> None:
        """Run a kernel, or record it, over as many rows as `rows_of` has in use."""
        if self._recording is not None:
            self._recording.add(op, rows_of, arguments)
        else:
            launches = Launches(self._kernels)
            launches.add(op, len(rows_of), None, arguments)
            launches.owned += arguments.values()
            self._stream.submit(launches)


def _of(*records: object) -> dict[str, Value]:
    """The records' tensors and numbers. Kernels pick their arguments by name."""
    fields = (item for record in records for item in vars(record).items())
    return {name: value for name, value in fields if isinstance(value, Tensor | int | float | None)}
