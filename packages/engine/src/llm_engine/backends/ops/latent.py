"""Multi-head latent attention (MLA), which never expands a key or a value."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch, Latent, LayerCache
from llm_engine.backends.ops.attention import CONTEXT_PARALLELISM, partial_attention, rotate, store
from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import op

R = TypeVar("R")


@op
def latent_attention(
    backend: object, queries: Latent, keys: Latent, batch: Batch, cache: LayerCache, rotary: Tensor
) -> Tensor:
    """Rotates and stores the keys, and attends. Returns each head's mean of the latents."""
    return partial_latent_attention.bind(backend)(queries, keys, batch, cache, rotary)[0]


@op(feature=CONTEXT_PARALLELISM)
def partial_latent_attention(
    backend: object, queries: Latent, keys: Latent, batch: Batch, cache: LayerCache, rotary: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns `latent_attention` over one shard's keys, with log sums like `partial_attention`."""
    store(joined(keys, 1, rotary, batch)[:, None], batch, cache)
    heads = joined(queries, cache.shape.heads, rotary, batch)
    return partial_attention.bind(backend)(heads, batch, cache)


def joined(parts: Latent, heads: int, rotary: Tensor, batch: Batch) -> Tensor:
    """Returns [tokens, heads, a latent and then its rotated part]."""
    latents, rest = (part.unflatten(1, (heads, -1)) for part in parts)
    pairs = rest[..., -rotary.shape[1] :]
    turned = rotate(pairs[..., ::2], pairs[..., 1::2], rotary[batch.positions])
    return torch.cat([latents, turned], dim=2)


def _attend(given: ExampleInputs, attend: Callable[..., R], shards: int) -> R:
    """Fills a cache, and returns the result of the step."""
    cache = given.cache(AttentionShape(2, 1, 32 + 16, 0.15, latent=32, shards=shards))
    rotary = given.rotary(16)
    for past in (True, False):
        parts = [given.per_token(width, past=past) for width in (2 * 32, 2 * 24, 32, 16)]
        result = attend(Latent(*parts[:2]), Latent(*parts[2:]), given.batch(past), cache, rotary)
    return result


@latent_attention.example
def _(given: ExampleInputs) -> list[Tensor]:
    return [_attend(given, latent_attention.bind(given.backend), shards=1)]


@partial_latent_attention.example
def _(given: ExampleInputs) -> list[Tensor]:
    return [*_attend(given, partial_latent_attention.bind(given.backend), shards=2)]
