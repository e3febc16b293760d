"""Estimates one deployment's memory, latency and throughput, from the roofline and the links."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from llm_engine.backends.buffers import AttentionShape
from llm_engine.decoding.drafters import ngram
from llm_engine.execution.kv_layout import BLOCKS_A_STATE
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.planning.machine import DeviceRates, Machine, kv_bytes, weight_bytes
from llm_engine.parallel.planning.profile import (
    SCAN_FLOPS,
    STATE_ITEMSIZE,
    ExpertsProfile,
    LayerProfile,
    ModelProfile,
)
from llm_proto.settings import EngineSettings

# Assumptions.
_LAYER_SECONDS = 25e-6  # for a layer's small kernels and the gaps between its large ones
_GRAPH_BYTES = 2**30  # on a GPU, with its libraries' workspaces
_BYTES_PER_ACTIVATION, _BYTES_PER_LOGIT = 32, 8  # at the peak of its largest step
_STATE_COPIES = 2  # of a running sequence: the live one, and a checkpoint


class Deployment(NamedTuple):
    """One way to put a model on a machine: a parallel config, and replicas of it."""

    parallel: ParallelConfig
    replicas: int
    nodes: int = 1  # that each replica spans
    units: int = 1  # of each rank


class RequestLengths(NamedTuple):
    """The tokens in and out that every request is taken to have."""

    prompt: int
    output: int


class SpeedEstimate(NamedTuple):
    """A deployment's speed with so many streams, each sending a request when its last has ended."""

    streams: int  # over all replicas
    ttft: float  # seconds, with no queue
    tpot: float  # seconds, with the others' prompts
    decode: float  # seconds for each token while no prompt comes
    tokens_per_second: float  # of output, over all replicas


class _Step(NamedTuple):
    streams: float  # that decode
    prompt: float = 0  # the tokens of a chunk


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes on the fullest rank, and what a replica's KV pool then holds."""

    weights: int
    kv: int
    pool_tokens: float  # of one sequence; infinite for a model with no KV
    streams: int


class DeploymentEstimator:
    """Estimates one deployment.

    Making one raises `SetupError` if the model cannot be divided so.
    """

    def __init__(
        self,
        profile: ModelProfile,
        machine: Machine,
        settings: EngineSettings,
        deployment: Deployment,
        lengths: RequestLengths,
    ) -> None:
        self.deployment = deployment
        self._profile, self._machine, self._settings = profile, machine, settings
        self._parallel, self._lengths = deployment.parallel, lengths
        self._stages = profile.stages(deployment.parallel)
        self._capacity = settings.capacity(machine.capacity)
        self._widths = profile.quantization.widths(weight_bytes(settings))
        self._kv_size = kv_bytes(settings)
        self._activation = weight_bytes(settings) if machine.is_gpu else 4
        self._in_node = self._parallel.size // deployment.nodes  # of one replica's ranks
        self._neighbours = math.ceil(deployment.replicas / (machine.nodes // deployment.nodes))
        self.memory = self._estimate_memory()

    @property
    def most_streams(self) -> int:
        """The most streams that one replica runs at once."""
        return max(min(self.memory.streams, *self._capacity), 1)

    def speed(self, streams: int) -> SpeedEstimate:
        """Estimate the speed with so many streams, over all replicas.

        A pipeline has a batch in each stage, and a prompt's chunks follow each other.
        """
        (prompt, output), parallel = self._lengths, self._parallel
        own = math.ceil(streams / self.deployment.replicas)  # of the busiest replica
        batches = min(parallel.pipeline, own)
        busy = min(self._in_node, parallel.tensor * batches) * self._neighbours
        rates = self._machine.rates_of(self.deployment.units, busy * self.deployment.units)
        plain = self._times(_Step(own / batches), rates)
        decode = max(sum(plain), batches * max(plain))

        others = (own - 1) / batches
        room = max(self._capacity.tokens - others, 1)
        chunks = math.ceil(prompt / min(room, self._settings.long_prefill_token_threshold or room))
        mixed = self._times(_Step(others, prompt / chunks), rates)
        ttft = sum(mixed) + (chunks - 1) * max(mixed) + (max(plain) if others else 0)

        # A lone prompt holds the streams up in every stage in turn; many of them overlap.
        extra = [max(longer - usual, 0) for longer, usual in zip(mixed, plain, strict=True)]
        arrivals = (own - 1) / output  # for each of a stream's tokens
        alone = sum(extra) + (chunks - 1) * max(extra)
        delay = max(min(arrivals, 1) * alone, arrivals * chunks * max(extra))
        request = ttft + (output - 1) * decode + output * delay
        return SpeedEstimate(streams, ttft, decode + delay, decode, streams * output / request)

    @property
    def _longest_draft(self) -> int:
        """The draft tokens that a live state logs. No method's default is more than ngram's."""
        if (config := self._settings.speculative_config) is None:
            return 0 if self._machine.is_gpu else ngram.LONGEST
        return 0 if config.method == "none" else config.num_speculative_tokens or ngram.LONGEST

    def _estimate_memory(self) -> MemoryEstimate:
        weights = [stage.weight_bytes(self._widths) for stage in self._stages]
        rooms = [max(self._room(own, sum(weights) / len(weights)), 0) for own in weights]
        # The pool of the stage that needs most, which the others' are in proportion to.
        token = max(stage.kv_bytes(1) for stage in self._stages)
        state = max(stage.state_bytes for stage in self._stages)
        log = self._longest_draft * max(stage.logged_bytes for stage in self._stages)
        held = _STATE_COPIES * state + log
        pool, streams, length = math.inf, math.inf, sum(self._lengths)
        for stage, room in zip(self._stages, rooms, strict=True):
            # A block serves KV or a state, so a stage's has the size of whichever needs more.
            share = max(stage.kv_bytes(1) / (token or 1), stage.state_bytes / (state or 1))
            if share:
                kv = share * token * length if state else stage.kv_bytes(length)
                pool = min(pool, room / share)
                streams = min(streams, room / (kv + share * held))
        if blocks := self._settings.num_gpu_blocks_override:
            block = token * self._settings.block_size * self._parallel.context
            pool = min(pool, blocks * (block or state / BLOCKS_A_STATE))
            streams = min(streams, pool / (token * length + held))
        left = pool - held
        tokens = 0 if left < 0 else int(left / token) if token else math.inf
        return MemoryEstimate(max(weights), int(pool), tokens, int(streams))

    def _room(self, weights: int, mean_weights: float) -> float:
        """The bytes for a rank's pool.

        A GPU is its own, while ranks on cores share a node's memory.
        """
        machine, settings, profile = self._machine, self._settings, self._profile
        if machine.is_gpu:
            sequences, tokens = self._capacity
            steps = _GRAPH_BYTES + tokens * profile.hidden * _BYTES_PER_ACTIVATION
            steps += sequences * profile.vocabulary * _BYTES_PER_LOGIT
            free = machine.memory - weights - steps
            usual = free - (1 - settings.gpu_memory_utilization) * machine.memory
        else:
            ranks = self._in_node * self._neighbours
            free = int(machine.memory / ranks - mean_weights)
            usual = free / 2 if ranks == 1 else min(free, machine.memory / (3 * ranks))
        if (given := settings.kv_cache_memory_bytes) is not None:
            return given if given <= free else 0
        return usual

    def _times(self, step: _Step, rates: DeviceRates) -> list[float]:
        """The seconds that a step takes in each stage."""
        profile, parallel, times = self._profile, self._parallel, []
        tokens, entries = step.streams + step.prompt, step.streams + bool(step.prompt)
        for index, stage in enumerate(self._stages):
            seconds = sum(n * self._layer(layer, step, rates) for layer, n in stage.layers.items())
            if index == 0:
                seconds += self._sum(parallel.tensor, tokens * profile.hidden)
            else:
                is_near = (
                    index * parallel.tensor % self._in_node and parallel.tensor <= self._in_node
                )
                link = self._machine.link if is_near else self._machine.network
                seconds += link.seconds + 4 * tokens * profile.hidden / link.bytes_per_second
            if stage.head:
                seconds += _roofline(
                    stage.head * self._widths.table, 2 * stage.head * entries, rates
                )
                seconds += self._gather(parallel.tensor, entries * profile.vocabulary)
            times.append(seconds)
        return times

    def _layer(self, layer: LayerProfile, step: _Step, rates: DeviceRates) -> float:
        parallel = self._parallel
        tokens = step.streams + step.prompt
        sums = layer.sublayers * self._sum(parallel.tensor, tokens * self._profile.hidden)
        seconds = _LAYER_SECONDS + sums
        seconds += _roofline(layer.dense_bytes(self._widths), 2 * layer.dense * tokens, rates)
        if layer.experts:
            read, products = _expert_load(layer.experts, tokens)
            size = layer.experts.size
            seconds += _roofline(read * size * self._widths.matrix, 2 * products * size, rates)
        moved = 2 * STATE_ITEMSIZE * layer.state * (step.streams + bool(step.prompt))  # in and out
        seconds += _roofline(moved, SCAN_FLOPS * layer.state * tokens, rates)
        return seconds + sum(self._attention(shape, step, rates) for shape in layer.shapes)

    def _attention(self, shape: AttentionShape, step: _Step, rates: DeviceRates) -> float:
        (prompt, output), parallel = self._lengths, self._parallel
        value = shape.value_size
        flops = 2 * shape.heads * (shape.head_size + value)  # for each query and key
        keys = step.streams * _keys(shape, prompt + output / 2)
        seconds = _roofline(keys * shape.width * self._kv_size, keys * flops, rates)
        seconds += step.prompt * _keys(shape, prompt / 2) * flops / rates.flops_per_second
        heads = (step.streams + step.prompt) * shape.heads
        seconds += self._gather(parallel.context, heads * shape.head_size)
        seconds += self._gather(parallel.context, heads * parallel.context)
        return seconds + self._sum(parallel.context, heads * value)

    def _sum(self, ranks: int, elements: float) -> float:
        """The seconds of an all-reduce: round a ring, all sent to all, or else in slices."""
        settings = self._settings
        is_ordered = settings.batch_invariant or settings.distributed_backend == "gloo"
        copies = ranks if is_ordered or not self._machine.is_gpu else 2
        whole = self._gather(ranks, copies * elements)
        has_slices = self._machine.is_gpu and settings.distributed_backend != "gloo"
        return min(whole, 2 * self._gather(ranks, elements)) if has_slices else whole

    def _gather(self, ranks: int, elements: float) -> float:
        """The seconds of an all-gather. `elements` are those of all ranks together."""
        link = self._machine.network if self._in_node % ranks else self._machine.link
        received = elements * self._activation * (ranks - 1) / ranks
        return link.seconds * math.log2(ranks) + received / link.bytes_per_second


def _roofline(read: float, flops: float, rates: DeviceRates) -> float:
    return max(read / rates.bytes_per_second, flops / rates.flops_per_second)


def _keys(shape: AttentionShape, length: float) -> float:
    """The number of a sequence's keys that a rank keeps."""
    return min(length, shape.window or length) / shape.shards


def _expert_load(experts: ExpertsProfile, tokens: float) -> tuple[float, float]:
    """The experts that the busiest rank reads, and the rows it multiplies, if routing is even."""
    share = experts.held / experts.total
    read = experts.total * (1 - (1 - experts.chosen / experts.total) ** tokens)

    def busiest(total: float, spread: float) -> float:
        """The expected maximum of 1 / share binomial draws, roughly."""
        variance = total * share * (1 - share) * spread
        return min(total, total * share + math.sqrt(-2 * variance * math.log(share)))

    return busiest(read, max(1 - read / experts.total, 0)), busiest(tokens * experts.chosen, 1)
