"""The backend for NVIDIA GPUs: Triton kernels, cuBLAS and CUDA graphs.

The residual stream is fp32. So are sums and routers' logits. The rest is in the weights' format.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import structlog
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache, SlotState
from llm_engine.backends.contract import Backend, Download, Graph, Latent
from llm_engine.backends.cuda.drafting import CudaDraftOps
from llm_engine.backends.cuda.driver import Driver
from llm_engine.backends.cuda.graphs import CudaGraphRunner, PiecewiseGraph
from llm_engine.backends.cuda.group import HostGroup, NcclGroup
from llm_engine.backends.cuda.kernels import (
    adjust,
    aligned,
    linear,
    logprobs,
    lookup,
    packed_linear,
    packed_lookup,
    sample,
)
from llm_engine.backends.cuda.kernels.adapters import addend
from llm_engine.backends.cuda.kernels.attention import PagedAttention
from llm_engine.backends.cuda.kernels.commit import commit
from llm_engine.backends.cuda.kernels.experts import experts
from llm_engine.backends.cuda.kernels.latent import latent_attention
from llm_engine.backends.cuda.kernels.norm import add_norm
from llm_engine.backends.cuda.kernels.reweigh import reweigh
from llm_engine.backends.cuda.kernels.rotary import rotate_and_store
from llm_engine.backends.cuda.packed import Packed, pack_quantized
from llm_engine.backends.cuda.transfers import HostDeviceCopier
from llm_engine.backends.groups import Group, Peers
from llm_engine.backends.parameters import Activation, Adapters, Matrix, Norm, Routing
from llm_engine.backends.quantized import Quantized
from llm_proto.errors import SetupError
from llm_proto.settings import Capacity, EngineSettings

__all__ = ["CudaBackend"]

log = structlog.get_logger()

_LARGE_DEVICE_BYTES = 70 * 2**30


@dataclass(frozen=True)
class _Router(Matrix):
    """A matrix whose products are float32."""


class CudaBackend(Backend):
    has_fp8_kv = has_kv_scales = True

    def __init__(
        self, settings: EngineSettings, dtype: torch.dtype, driver: Driver | None = None
    ) -> None:
        super().__init__(settings, dtype)
        self._driver = driver = driver or Driver(settings.device)
        self.device, chip = driver.device, driver.chip
        if chip.capability < (8, 0):
            raise SetupError(
                f"The cuda backend needs a GPU of compute capability 8.0 or later, and the "
                f"{chip.name} has {chip.capability[0]}.{chip.capability[1]}. Use --device cpu."
            )
        self.activate()
        self.activation_dtype = dtype
        self.device_memory = driver.memory()[1]
        large = self.device_memory >= _LARGE_DEVICE_BYTES
        self.capacity = settings.capacity(Capacity(1024, 8192) if large else Capacity(256, 2048))
        self._invariant = settings.batch_invariant
        mode = "batch-invariant" if self._invariant else "cuBLAS"
        self.identity = f"cuda ({chip.name}, {mode}, triton {triton.__version__}, {chip.ptxas})"
        if chip.miscompiles_wgmma and dtype != torch.float32:
            log.warning(
                "attention does without wgmma, so long prompts are slower",
                cause=f"{chip.ptxas} can miscompile it",
                remedy=chip.ptxas.remedy,
            )
        self._transfers = HostDeviceCopier(driver)
        self._workspaces: dict[tuple[str, int], Tensor] = {}
        self._attentions: dict[tuple[AttentionShape, bool], PagedAttention] = {}
        self._pieces: PiecewiseGraph | None = None
        self.drafting = CudaDraftOps(self._empty, self._choose)

    def activate(self) -> None:
        self._driver.activate()

    def connect(self, peers: Peers) -> Group:
        self.activate()  # the caller may be a new thread
        if peers.transport == "gloo":
            return HostGroup(self._driver, peers, self._outside_graphs)
        return NcclGroup(self._driver, peers, self._invariant)

    def free_memory(self) -> int:
        return self._driver.memory()[0]

    def trim(self) -> None:
        self._driver.trim()

    def synchronize(self) -> None:
        self._driver.synchronize()

    def allocate_kv(self, shape: AttentionShape, blocks: int, block_size: int) -> Tensor:
        if shape.head_size % 2 or shape.head_size - shape.latent > 256 or shape.latent > 512:
            raise SetupError(
                f"The cuda backend needs an even head size of at most 256, not {shape.head_size}. "
                "Use --backend reference."
            )
        return super().allocate_kv(shape, blocks, block_size)

    def upload(self, values: NDArray[Any]) -> Tensor:
        return self._transfers.upload(values)

    def write(self, into: Tensor, values: NDArray[Any], rows: NDArray[Any] | None = None) -> None:
        if rows is None:
            self._transfers.write(into, values)
        else:
            into.index_copy_(0, self.upload(rows.astype(np.int64)), self.upload(values))

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return self._transfers.download(tensors)

    def read_blocks(self, pools: Sequence[Tensor], blocks: list[int], into: NDArray[Any]) -> None:
        with self._driver.beside():
            super().read_blocks(pools, blocks, into)

    def write_blocks(self, pools: Sequence[Tensor], blocks: list[int], data: NDArray[Any]) -> None:
        with self._driver.beside():
            super().write_blocks(pools, blocks, data)

    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix:
        padded = partial(self._padded, dtype=self.dtype)
        outputs, inputs = weight.shape[-2] // (2 if activation.is_gated else 1), weight.shape[-1]
        packed_bias = None if bias is None else padded(bias)
        rows, count = padded(weight.reshape(-1, inputs)), math.prod(weight.shape[:-2])
        return Matrix(rows, packed_bias, activation, inputs, outputs, count)

    def pack_quantized(
        self, weight: Quantized, bias: Tensor | None, activation: Activation
    ) -> Matrix:
        if (chip := self._driver.chip).miscompiles_wgmma:
            raise SetupError(
                f"Quantized weights could give wrong results on the {chip.name} with {chip.ptxas} "
                f"({chip.ptxas.path}), which can miscompile wgmma. {chip.ptxas.remedy}"
            )
        return pack_quantized(weight, bias, activation, self.dtype, self._driver)

    def pack_router(self, weight: Tensor) -> Matrix:
        (outputs, inputs), dtype = weight.shape, self.router_dtype(weight)
        return _Router(self._padded(weight, dtype), None, Activation.NONE, inputs, outputs)

    def capture(self, step: Callable[[Batch], tuple[Tensor, ...]], batch: Batch) -> Graph:
        graphs = CudaGraphRunner(step, batch)
        graphs.capture(self._driver, partial(setattr, self, "_pieces"))
        return graphs

    def prepare(self, batch: Batch, state: SlotState) -> None:
        lookup.prepare(batch, state)

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        out = self._empty(len(ids), table.inputs, dtype=torch.float32)
        if isinstance(table, Packed):
            packed_lookup.embed(out, ids, table)
        else:
            lookup.gather(out, table.weight, ids, range(table.first, table.first + table.outputs))
        return out

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self._empty(len(indices), x.shape[1], dtype=x.dtype)
        lookup.gather(out, x, indices)
        return out

    def put(self, into: Tensor, x: Tensor, indices: Tensor | None = None) -> None:
        lookup.put(into, x, indices)

    def join(self, parts: Sequence[Tensor], is_residual: bool = False) -> Tensor:
        widths, dtype = (
            [part.shape[1] for part in parts],
            torch.float32 if is_residual else self.dtype,
        )
        out = self._empty(len(parts[0]), sum(widths), dtype=dtype)
        for into, part in zip(out.split(widths, dim=1), parts, strict=True):
            lookup.put(into, part)
        return out

    def add(self, residual: Tensor, update: Tensor) -> None:
        lookup.put(residual, update, adds=True)

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out = self._empty(*residual.shape, dtype=self.dtype)
        add_norm(out, residual, update, norm)
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._linear(x[:, : matrix.inputs] if matrix.count == 1 else x, matrix, None)

    def adapted_linear(self, x: Tensor, matrix: Matrix, adapters: Adapters, batch: Batch) -> Tensor:
        return self._linear(x, matrix, addend(self._empty, x, adapters, batch))

    def experts(
        self, x: Tensor, logits: Tensor, routing: Routing, up: Matrix, down: Matrix
    ) -> Tensor:
        return experts(self._empty, x, logits, routing, up, down, self._driver.chip)

    def rotate_and_store(
        self,
        qkv: Tensor,
        batch: Batch,
        cache: LayerCache,
        rotary: Tensor | None,
        norms: tuple[Norm, Norm] | None,
    ) -> Tensor:
        width = cache.shape.heads * cache.shape.head_size
        queries = self._token_rows("queries", len(qkv), width, self.query_dtype)
        rotate_and_store(queries, qkv, batch, cache, rotary, norms)
        return queries

    def attention(self, queries: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self._attention(queries, batch, cache, None)

    def partial_attention(
        self, queries: Tensor, batch: Batch, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        log_sums = self._token_rows("log sums", len(queries), cache.shape.heads, torch.float32)
        return self._attention(queries, batch, cache, log_sums), log_sums

    def latent_attention(
        self, queries: Latent, keys: Latent, batch: Batch, cache: LayerCache, rotary: Tensor
    ) -> Tensor:
        out = self._empty(*queries.latents.shape, dtype=self.dtype)
        latent_attention(
            out, None, queries, keys, batch, cache, rotary, self.query_dtype, self._driver.chip
        )
        return out

    def partial_latent_attention(
        self, queries: Latent, keys: Latent, batch: Batch, cache: LayerCache, rotary: Tensor
    ) -> tuple[Tensor, Tensor]:
        out = self._empty(*queries.latents.shape, dtype=self.dtype)
        log_sums = self._empty(len(out), cache.shape.heads, dtype=torch.float32)
        latent_attention(
            out, log_sums, queries, keys, batch, cache, rotary, self.query_dtype, self._driver.chip
        )
        return out, log_sums

    def reweigh(self, x: Tensor, log_sums: Tensor, shard: int, shards: int) -> None:
        reweigh(x, log_sums, shard, shards)

    def restrict(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        adjust.restrict(logits, rows, allowed)

    def sample(self, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> Tensor:
        out = self._empty(len(slots), dtype=torch.int32)
        self._choose(out, logits, slots, ends, state)
        return out

    def commit(self, chosen: Tensor, batch: Batch, sequences: int, state: SlotState) -> Tensor:
        out = self._empty(sequences, 3, dtype=torch.int32)
        commit(out, chosen, batch, state)
        return out

    def logprobs(
        self, logits: Tensor, targets: Tensor, width: int, ends: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        rows = len(targets)
        columns = (
            self._empty(rows, dtype=torch.float32),
            self._empty(rows, dtype=torch.int32),
            self._empty(rows, width, dtype=torch.int32),
            self._empty(rows, width, dtype=torch.float32),
        )
        logprobs.logprobs(columns, logits, targets)
        return columns

    def _padded(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        copy = self.zeros(aligned(len(tensor)), *tensor.shape[1:], dtype=dtype)
        copy[: len(tensor)].copy_(tensor)
        return copy

    def _attention(
        self, queries: Tensor, batch: Batch, cache: LayerCache, log_sums: Tensor | None
    ) -> Tensor:
        if (kind := (cache.shape, batch.key_counts is None)) not in self._attentions:
            self._attentions[kind] = PagedAttention(
                cache, self.query_dtype, self._driver.chip, self._invariant, self._empty
            )
        tokens, width = queries.shape
        out = self._token_rows("attention", tokens, width, self.dtype)
        launch = partial(self._attentions[kind], out, log_sums, queries, batch, cache)
        if self._pieces is not None and self._pieces.bucket.mixed:
            self._pieces.interrupt(launch)  # its grids and splits follow the step's true sizes
        else:
            launch(tokens, len(batch.slots))
        return out

    def _outside_graphs(self, work: Callable[[], None]) -> None:
        if self._pieces is None:
            work()
        else:
            self._pieces.interrupt(lambda tokens, sequences: work())

    def _linear(self, x: Tensor, matrix: Matrix, more: Tensor | None) -> Tensor:
        if isinstance(matrix, Packed):
            return self._packed_linear(x, matrix, more)
        if isinstance(matrix, _Router):
            return self._router_logits(x, matrix, more)
        width, is_ours = matrix.count * matrix.outputs, self._invariant or matrix.count > 1
        if not is_ours and matrix.activation is Activation.NONE and more is None:
            return functional.linear(x, matrix.weight, matrix.bias)[:, :width]
        out = self._empty(len(x), aligned(width), dtype=self.dtype)[:, :width]
        if is_ours:
            linear.matmul(out, x, matrix, self._driver.chip, more)
        else:
            product = functional.linear(x, matrix.weight, matrix.bias)
            linear.activate(out, product, matrix.activation, more)
        return out

    def _router_logits(self, x: Tensor, matrix: _Router, more: Tensor | None) -> Tensor:
        if x.dtype != matrix.weight.dtype:
            x = self.join([x], is_residual=True)
        out = self._empty(len(x), len(matrix.weight), dtype=torch.float32)[:, : matrix.outputs]
        linear.matmul(out, x, matrix, self._driver.chip, more)
        return out

    def _packed_linear(self, x: Tensor, matrix: Packed, more: Tensor | None) -> Tensor:
        if matrix.order is not None:
            given, x = x, self._empty(len(x), len(matrix.order), dtype=x.dtype)
            packed_lookup.reorder(x, given, matrix.order)
        out = self._empty(len(x), aligned(matrix.outputs), dtype=self.dtype)[:, : matrix.outputs]
        packed_linear.matmul(self._empty, out, x, matrix, self._driver.chip, more)
        return out

    def _choose(
        self, out: Tensor, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState
    ) -> None:
        width = aligned(logits.shape[1])
        scores = self._workspace("scores", self.most_entries, width, torch.float32)
        adjusted = self._empty(len(slots), dtype=torch.int32)
        adjust.adjust(scores, adjusted, logits, slots, ends, state)
        sample.choose(out, logits, scores, adjusted, slots, ends, state)

    def _empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def _token_rows(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        if rows > self.capacity.tokens:  # an image's patches, which are in no graph
            return self._empty(rows, width, dtype=dtype)
        return self._workspace(name, self.capacity.tokens, width, dtype)[:rows]

    def _workspace(self, name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """A buffer that outlives every graph, and that each layer uses in turn."""
        if (name, width) not in self._workspaces:
            self._workspaces[name, width] = self._empty(rows, width, dtype=dtype)
        return self._workspaces[name, width]
