"""Counts what the fullest rank of each pipeline stage holds, with no weights and in little time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import torch

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.groups import Group
from llm_engine.backends.parameters import Activation
from llm_engine.execution.kv_layout import no_cache
from llm_engine.layers.attention_cache import attended_shapes
from llm_engine.layers.basic import AddNorm, parameters_of
from llm_engine.layers.decoder import Block, Decoder
from llm_engine.layers.mlp import Mixture, Mlp
from llm_engine.layers.sharding import Shard, Split
from llm_engine.models.dummy import CountingCheckpoint, meta_backend
from llm_engine.models.footprint import ParameterCounter, WeightWidths
from llm_engine.models.loading import ModelLoader
from llm_engine.models.weights import Weights
from llm_engine.parallel.config import ParallelConfig, divide_layers
from llm_engine.scheduling.cache.specs import CacheSpec

STATE_ITEMSIZE = torch.float32.itemsize
SCAN_FLOPS = 5  # for each float of a state and each token: a decay, an update and a read

_KV_DTYPES = {1: torch.uint8, 2: torch.float16, 4: torch.float32}  # only their sizes count


class ExpertsProfile(NamedTuple):
    """The counts of one layer's experts."""

    total: int  # in the whole layer
    chosen: int  # by each token
    held: int  # by this rank, whole or in slices
    size: int  # the parameters that it has of each


class LayerProfile(NamedTuple):
    """The sizes of a rank's part of one layer."""

    parameters: int
    matrices: int  # of those, the ones that quantization is for
    shapes: tuple[AttentionShape, ...]  # of its attention, for its work
    specs: tuple[CacheSpec, ...]  # of its caches
    experts: ExpertsProfile | None
    state: int  # the floats of one sequence's recurrent states
    logged: int  # and those that it logs for each draft token
    sublayers: int  # each ends in a sum among the ranks
    work: int  # the parameters that multiply each token
    table: int  # those of its own embedding, of which a token reads one row

    @property
    def dense(self) -> int:
        """The parameters that every token uses."""
        experts = self.experts.held * self.experts.size if self.experts else 0
        return self.parameters - experts - self.table

    def dense_bytes(self, widths: WeightWidths) -> int:
        return widths.of(self.dense, self.matrices - (self.parameters - self.table - self.dense))


class StageProfile(NamedTuple):
    """The sizes of the fullest rank of one pipeline stage."""

    layers: dict[LayerProfile, int]  # how many of each kind
    head: int  # its parameters of the output head
    parameters: int  # all that it holds
    tables: int  # of those, the embedding's and the head's

    def weight_bytes(self, widths: WeightWidths) -> int:
        matrices = sum(count * layer.matrices for layer, count in self.layers.items())
        own = sum(count * layer.table for layer, count in self.layers.items())
        return widths.of(self.parameters, matrices, self.tables + own)

    def kv_bytes(self, length: int) -> float:
        """The bytes of one sequence's KV."""
        return sum(
            count * spec.bytes_for(length)
            for layer, count in self.layers.items()
            for spec in layer.specs
        )

    @property
    def state_bytes(self) -> int:
        """The bytes of one copy of a sequence's recurrent states."""
        return sum(count * layer.state for layer, count in self.layers.items()) * STATE_ITEMSIZE

    @property
    def logged_bytes(self) -> int:
        """The bytes that a sequence's live states log for each draft token."""
        return sum(count * layer.logged for layer, count in self.layers.items()) * STATE_ITEMSIZE


class _Part(NamedTuple):
    layers: list[LayerProfile]
    table: int  # of the embedding, and as many of the head
    rest: int  # what every stage has, such as an image encoder


@dataclass(frozen=True)
class _NotingShard(Shard):
    """A whole model, which notes the heads and groups of its recurrent layers."""

    groupings: set[tuple[int, int]] = field(default_factory=set)

    def grouped(
        self, heads: int, groups: int, what: str, rank: int | None = None
    ) -> tuple[Split, Split]:
        self.groupings.add((heads, groups))
        return super().grouped(heads, groups, what, rank)


@dataclass(frozen=True)
class _ProfilingWeights(Weights):
    """Builds only some layers, notes their sizes, and takes no time over each expert."""

    only: Sequence[int] = ()
    sizes: list[tuple[int, int]] = field(default_factory=list)  # parameters, and in matrices

    def decoder(
        self, layers: int, block: Callable[[int], Block], norm: Callable[[], AddNorm]
    ) -> Decoder:
        assert isinstance(self.checkpoint, CountingCheckpoint)
        assert isinstance(self.rounding, ParameterCounter)
        blocks = []
        for index in self.only or range(layers):
            read, quantizable = self.checkpoint.elements, self.rounding.elements
            blocks.append(block(index))
            self.sizes.append(
                (self.checkpoint.elements - read, self.rounding.elements - quantizable)
            )
        return Decoder(blocks, norm())

    def experts(
        self,
        count: int,
        size: int,
        inner: int,
        gate: str | None,
        up: str,
        down: str,
        *,
        activation: Activation = Activation.GATED_SILU,
        bias: bool = False,
    ) -> Mlp:
        return self.stacked_experts(count, size, inner, up, down, activation=activation, bias=bias)


class ModelProfile:
    """A model's sizes under any parallel config.

    The model's own code divides it, on the meta device, and for one layer of each kind.
    """

    def __init__(self, loader: ModelLoader, kv_itemsize: int = 2) -> None:
        sample = loader.outline(Shard(layers=range(1))).model
        self.hidden, self.vocabulary = sample.head.inputs, loader.config.vocab_size
        self.quantization = loader.quantization
        self._code, self._config = type(sample), loader.config
        self._has_head, self._is_tied = not self._config.embeds, sample.head is sample.embedding
        self._backend = meta_backend()
        self._backend.kv_dtype = _KV_DTYPES[kv_itemsize]
        self._whole = whole = self._profile_part(shard := _NotingShard(), ())
        self._groupings = shard.groupings
        self._kinds = {layer: index for index, layer in enumerate(whole.layers)}
        self._shapes = {shape for layer in whole.layers for shape in layer.shapes}
        self._parts = {ParallelConfig(): whole}
        self.has_encoder = loader.is_encoder_decoder
        self.has_experts = any(layer.experts for layer in whole.layers)
        self.has_states = any(layer.state for layer in whole.layers)

    def stages(self, parallel: ParallelConfig) -> list[StageProfile]:
        """The profile of each stage. Raises `SetupError` if the model cannot be divided so."""
        if (within := replace(parallel, pipeline=1)) not in self._parts:
            self._parts[within] = self._fullest(within)
        part, stages = self._parts[within], []
        costs = [layer.work for layer in self._whole.layers]
        head = self._whole.table * self._has_head
        for own in divide_layers(costs, head, parallel.pipeline, self._config.can_begin_stage):
            layers, is_first = part.layers[own.start : own.stop], own.start == 0
            if not (self.has_states or any(layer.specs for layer in layers)):
                raise no_cache()
            has_head = self._has_head and own.stop == len(costs)
            tables = (is_first or has_head) if self._is_tied else is_first + has_head
            held = sum(layer.parameters for layer in layers) + tables * part.table + part.rest
            stages.append(
                StageProfile(Counter(layers), part.table * has_head, held, tables * part.table)
            )
        return stages

    def kv_share(self, tensor: int, context: int) -> Fraction:
        """The share of a layer's KV on the rank that has most, summed over attention's shapes."""
        heads = (shape.kv_heads for shape in self._shapes)
        shares = (Fraction(math.ceil(n / (tensor // context)), n * context) for n in heads)
        return sum(shares, Fraction())

    def _fullest(self, parallel: ParallelConfig) -> _Part:
        """The largest part of each layer that any rank holds.

        The last rank gets what does not divide evenly, but another may have the most heads.
        """
        shards = [
            Shard(
                Group(rank, parallel.tensor),
                Group(rank % parallel.context, parallel.context),
                has_whole_experts=parallel.experts,
            )
            for rank in range(parallel.tensor)
        ]
        ranks = {len(shards) - 1}
        for shape in self._shapes:
            heads = enumerate(shard.heads(shape) for shard in shards)
            ranks.add(max((len(own.keys), len(own.queries), rank) for rank, own in heads)[2])
        for grouping in self._groupings:
            counts = (len(shard.grouped(*grouping, "heads of a group")[0].own) for shard in shards)
            ranks.add(max((count, rank) for rank, count in enumerate(counts))[1])
        indices = list(self._kinds.values())
        parts = [self._profile_part(shards[rank], indices) for rank in sorted(ranks)]
        fullest = {
            kind: max((part.layers[i] for part in parts), key=lambda layer: layer.parameters)
            for i, kind in enumerate(self._kinds)
        }
        return parts[-1]._replace(layers=[fullest[layer] for layer in self._whole.layers])

    def _profile_part(self, shard: Shard, only: Sequence[int]) -> _Part:
        counter = CountingCheckpoint()
        weights = _ProfilingWeights(
            counter, self._backend, shard=shard, rounding=self.quantization.counter(), only=only
        )
        model = self._code(self._config, weights, 1)
        layers = [
            _layer_profile(block, *sizes)
            for sizes, block in zip(weights.sizes, model.decoder.blocks, strict=True)
        ]
        table = model.embedding.matrix.parameters
        tables = table * (1 if self._is_tied else 2)
        rest = counter.elements - sum(layer.parameters for layer in layers) - tables
        return _Part(layers, table, rest)


def _layer_profile(block: Block, parameters: int, matrices: int) -> LayerProfile:
    caches = block.caches
    shapes = tuple(replace(shape, scale=1) for shape in attended_shapes(block.attention))
    specs = tuple(cache.spec for cache in caches)
    state = sum(shape.size for shape in block.attention.states)
    logged = sum(shape.logged for shape in block.attention.states)
    sublayers = (block.attention_norm is not None) + (block.mlp is not None)
    experts, table = _experts(block.mlp), parameters_of(block.table)
    return LayerProfile(
        parameters,
        matrices,
        shapes,
        specs,
        experts,
        state,
        logged,
        sublayers,
        block.parameters,
        table,
    )


def _experts(mlp: Mlp | Mixture | None) -> ExpertsProfile | None:
    if not isinstance(mlp, Mixture):
        return None
    held = mlp.experts.up.matrix.count
    return ExpertsProfile(
        mlp.router.outputs, mlp.routing.chosen, held, mlp.experts.parameters // held
    )
