"""Self-attention over the paged KV cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch, Latent
from llm_engine.backends.contract import Backend
from llm_engine.backends.groups import Group
from llm_engine.backends.ops.attention import (
    PLAIN_HEADS,
    attention,
    partial_attention,
    reweigh,
    rotate_and_store,
)
from llm_engine.backends.ops.gates import output_gate
from llm_engine.backends.ops.joint_norm import JointNorm, joint_norm, mean_squares
from llm_engine.backends.ops.latent import latent_attention, partial_latent_attention
from llm_engine.backends.parameters import HeadOptions, Norm
from llm_engine.layers.attention_cache import AttentionCache
from llm_engine.layers.basic import AddNorm, Linear, parameters_of
from llm_engine.layers.mixer import Cache, Mixer
from llm_proto.errors import SetupError


@dataclass(frozen=True)
class ContextParallelGroup:
    """A group whose ranks each keep some positions, and attend to those for all heads."""

    backend: Backend
    group: Group
    heads: tuple[int, ...]  # how many each rank projects
    _reweigh: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_reweigh", reweigh.bind(self.backend))

    def gather(self, own: Tensor) -> Tensor:
        size = own.shape[1] // self.heads[self.group.rank]
        return self.group.gather(own, [count * size for count in self.heads])

    def merge(self, own: Tensor, log_sums: Tensor) -> Tensor:
        """Returns the attention of this rank's heads, over all positions."""
        group, total = self.group, sum(self.heads)
        every = group.gather(log_sums, [total] * group.size)
        self._reweigh(own, every, group.rank, group.size)
        size, first = own.shape[1] // total, sum(self.heads[: group.rank])
        return group.sum(own)[:, first * size : (first + self.heads[group.rank]) * size]


class QKNorm:
    """An RMS norm over all query heads and one over all key heads, which ranks may divide."""

    def __init__(self, backend: Backend, norm: JointNorm, group: Group) -> None:
        self.norm, self.group = norm, group
        self._mean_squares, self._normalize = mean_squares.bind(backend), joint_norm.bind(backend)

    def __call__(self, qkv: Tensor) -> None:
        self._normalize(qkv, self.group.sum(self._mean_squares(qkv, self.norm)), self.norm)


@dataclass(frozen=True)
class Attention(Mixer):
    """Multi-head or grouped-query attention, over all earlier tokens or a window of them."""

    shape: AttentionShape
    qkv: Linear
    output: Linear
    rotary: Tensor | None = None
    norms: tuple[Norm, Norm] | None = None  # of each query head and each key head
    context: ContextParallelGroup | None = None
    kv_scales: Tensor | None = None  # `LayerCache.scales`
    is_gated: bool = False  # `qkv` then begins with a sigmoid gate for each input of `output`
    options: HeadOptions = PLAIN_HEADS
    sinks: Tensor | None = None  # `LayerCache.sinks`
    qk_norm: QKNorm | None = None
    softplus_gate: Linear | None = None  # gives a gate for each head, or for each input of `output`
    kv_source: int | None = None  # the earlier layer whose cache it reads, if it has no keys
    position_bias: Tensor | None = None  # `LayerCache.position_bias`
    _gate: Callable[..., Any] = field(init=False, repr=False, compare=False)
    _store: Callable[..., Any] = field(init=False, repr=False, compare=False)
    _attend: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        attend = attention if self.context is None else partial_attention
        store, has_options = rotate_and_store.bind(self.backend), self.options is not PLAIN_HEADS
        has_tables = self.sinks is not None or self.position_bias is not None
        is_plain = self.shape.is_plain and not has_tables and not has_options
        if not (is_plain or self.backend.has_attention_variants):
            raise SetupError(
                f"The backend {self.backend.identity!r} has only plain attention, and this model "
                "needs a variant of it, such as sinks or a soft cap. Use another --backend."
            )
        if self.is_gated or self.softplus_gate:
            object.__setattr__(self, "_gate", output_gate.bind(self.backend))
        store = partial(store, options=self.options) if has_options else store
        object.__setattr__(self, "_store", store)
        object.__setattr__(self, "_attend", attend.bind(self.backend))

    @property
    def caches(self) -> tuple[Cache, ...]:
        return (AttentionCache(self.backend, self.shape),) if self.kv_source is None else ()

    @property
    def attended(self) -> tuple[AttentionShape, ...]:
        return (self.shape,)

    @property
    def parameters(self) -> int:
        return parameters_of(self.qkv, self.output, self.softplus_gate)

    def with_options(self, **changes: Any) -> "Attention":
        """Returns the same layer with these of its `HeadOptions` changed."""
        return replace(self, options=replace(self.options, **changes))

    def linked(self, earlier: Mapping[int, Mixer]) -> Mixer:
        if self.kv_source is None:
            return self
        if not isinstance(source := earlier.get(self.kv_source), Attention):
            raise SetupError(
                f"This model's last layers read the KV of layer {self.kv_source}, and so must be "
                "in its pipeline stage. Lower --pipeline-parallel-size, or use "
                "--tensor-parallel-size."
            )
        return replace(self, index=source.index, kv_scales=source.kv_scales)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.mix(x, batch), batch)

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the heads' results, which are the input of `output`."""
        qkv, cache = self.qkv(x, batch), batch.caches[self.index]
        backend, context = self.backend, self.context
        gate = None
        if self.is_gated:
            gate, qkv = qkv[:, : self.output.inputs], qkv[:, self.output.inputs :]
        if self.qk_norm is not None:
            self.qk_norm(qkv)
        if self.kv_scales is not None or self.sinks is not None:
            cache = replace(cache, scales=self.kv_scales, sinks=self.sinks)
        if self.position_bias is not None:
            cache = replace(cache, position_bias=self.position_bias)
        if context is not None:
            own = context.heads[context.group.rank] * self.shape.head_size
            queries = context.gather(qkv[:, :own])
            qkv = backend.join([queries, qkv[:, own:]]) if self.options.has_keys else queries
        parts = self._attend(self._store(qkv, batch, cache, self.rotary, self.norms), batch, cache)
        mixed: Tensor = parts if context is None else context.merge(*parts)
        if gate is not None:
            self._gate(mixed, gate)
        if self.softplus_gate is not None:
            self._gate(mixed, self.softplus_gate(x, batch), True)
        return mixed


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """Multi-head latent attention (MLA).

    Keys and values are never expanded: queries go into the latent space, and results come out.
    """

    shape: AttentionShape
    shrink: tuple[Linear, AddNorm] | None  # before the queries
    queries: Linear
    compress: Linear  # to the latent, and the key's rotary part
    latent_norm: AddNorm
    absorb: Linear  # these two have a matrix for each head
    expand: Linear
    output: Linear
    rotary: Tensor
    context: ContextParallelGroup | None = None
    _attend: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        attend = latent_attention if self.context is None else partial_latent_attention
        object.__setattr__(self, "_attend", attend.bind(self.backend))

    @property
    def caches(self) -> tuple[Cache, ...]:
        return (AttentionCache(self.backend, self.shape),)

    @property
    def parameters(self) -> int:
        own = self.queries, self.compress, self.absorb, self.expand, self.output
        return parameters_of(self.shrink[0] if self.shrink else None, *own)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        own, keys = self.latents(x, self.shrunk(x, batch), batch)
        rest = keys, batch, batch.caches[self.index], self.rotary
        if (context := self.context) is None:
            mixed = self._attend(own, *rest)
        else:
            every = Latent(*map(context.gather, own))
            mixed = context.merge(*self._attend(every, *rest))
        return self.output(self.expand(mixed), batch)

    def shrunk(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the input of the queries' projection."""
        return self.shrink[1](self.shrink[0](x, batch)) if self.shrink else x

    def latents(self, x: Tensor, shrunk: Tensor, batch: Batch) -> tuple[Latent, Latent]:
        """Returns the queries and the keys."""
        queries = self.queries(shrunk, batch)
        compressed, size = self.compress(x, batch), self.shape.latent
        own = Latent(self.absorb(queries), queries)
        return own, Latent(self.latent_norm(compressed[:, :size]), compressed[:, size:])
