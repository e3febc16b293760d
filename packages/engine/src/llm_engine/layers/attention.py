"""Self-attention over the paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch, Latent
from llm_engine.backends.contract import Backend
from llm_engine.backends.groups import Group
from llm_engine.backends.ops.attention import (
    attention,
    partial_attention,
    reweigh,
    rotate_and_store,
)
from llm_engine.backends.ops.gates import output_gate
from llm_engine.backends.ops.latent import latent_attention, partial_latent_attention
from llm_engine.backends.parameters import Norm
from llm_engine.layers.attention_cache import AttentionCache
from llm_engine.layers.basic import AddNorm, Linear, parameters_of
from llm_engine.layers.mixer import Cache, Mixer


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

    def merge(self, partial: Tensor, log_sums: Tensor) -> Tensor:
        """Returns the attention of this rank's heads, over all positions."""
        group, total = self.group, sum(self.heads)
        every = group.gather(log_sums, [total] * group.size)
        self._reweigh(partial, every, group.rank, group.size)
        size, first = partial.shape[1] // total, sum(self.heads[: group.rank])
        return group.sum(partial)[:, first * size : (first + self.heads[group.rank]) * size]


@dataclass(frozen=True)
class Attention(Mixer):
    """Multi-head or grouped-query attention, over all earlier tokens or a sliding window."""

    shape: AttentionShape
    qkv: Linear
    output: Linear
    rotary: Tensor | None = None
    norms: tuple[Norm, Norm] | None = None  # of each query head and each key head
    context: ContextParallelGroup | None = None
    kv_scales: Tensor | None = None  # `LayerCache.scales`
    is_gated: bool = False  # `qkv` then begins with a sigmoid gate for each input of `output`
    _gate: Callable[..., Any] = field(init=False, repr=False, compare=False)
    _store: Callable[..., Any] = field(init=False, repr=False, compare=False)
    _attend: Callable[..., Any] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        attend = attention if self.context is None else partial_attention
        if self.is_gated:
            object.__setattr__(self, "_gate", output_gate.bind(self.backend))
        object.__setattr__(self, "_store", rotate_and_store.bind(self.backend))
        object.__setattr__(self, "_attend", attend.bind(self.backend))

    @property
    def caches(self) -> tuple[Cache, ...]:
        return (AttentionCache(self.backend, self.shape),)

    @property
    def parameters(self) -> int:
        return parameters_of(self.qkv, self.output)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, cache = self.qkv(x, batch), batch.caches[self.index]
        backend, context = self.backend, self.context
        gate = None
        if self.is_gated:
            gate, qkv = qkv[:, : self.output.inputs], qkv[:, self.output.inputs :]
        if self.kv_scales is not None:
            cache = replace(cache, scales=self.kv_scales)
        if context is not None:
            own = qkv.shape[1] - self.shape.width
            qkv = backend.join([context.gather(qkv[:, :own]), qkv[:, own:]])
        mixed = self._attend(self._store(qkv, batch, cache, self.rotary, self.norms), batch, cache)
        if context is not None:
            mixed = context.merge(*mixed)
        if gate is not None:
            self._gate(mixed, gate)
        return self.output(mixed, batch)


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
        queries = self.queries(
            self.shrink[1](self.shrink[0](x, batch)) if self.shrink else x, batch
        )
        compressed, size = self.compress(x, batch), self.shape.latent
        own = Latent(self.absorb(queries), queries)
        keys = Latent(self.latent_norm(compressed[:, :size]), compressed[:, size:])
        rest = keys, batch, batch.caches[self.index], self.rotary
        if (context := self.context) is None:
            mixed = self._attend(own, *rest)
        else:
            every = Latent(*map(context.gather, own))
            mixed = context.merge(*self._attend(every, *rest))
        return self.output(self.expand(mixed), batch)
