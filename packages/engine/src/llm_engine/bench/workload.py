"""Runs random requests through an engine, and counts the least work that they could take."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.parameters import Matrix
from llm_engine.bench.limits import DeviceLimits, measure_limits
from llm_engine.engine import Engine
from llm_engine.execution.model_runner import ModelRunner
from llm_engine.layers.attention_cache import attended_shapes, attention_shapes
from llm_engine.layers.basic import AbsentEmbedding, Embedding, Linear, Linears
from llm_engine.layers.decoder import Block
from llm_engine.layers.gemma4 import PerLayerEmbedding
from llm_engine.layers.mixer import Mixer
from llm_engine.layers.mlp import Mixture, Mlp
from llm_engine.models.base import Model
from llm_engine.parallel.executor import DistributedExecutor
from llm_engine.parallel.planning.profile import SCAN_FLOPS, STATE_ITEMSIZE
from llm_proto.errors import InvalidRequest
from llm_proto.request import Request
from llm_proto.sampling import SamplingParams
from llm_proto.step import Finish


class WorkloadRun(NamedTuple):
    """The time that a batch of requests took, and the least work of each of its steps."""

    seconds: float
    step_bytes: NDArray[np.float64]  # weights and KV that each step reads, and states in and out
    step_flops: NDArray[np.float64]

    def least_seconds(self, limits: DeviceLimits) -> float:
        """The time if every step ran at the tighter of the device's two limits."""
        reading = self.step_bytes / limits.bytes_per_second
        return float(np.maximum(reading, self.step_flops / limits.flops_per_second).sum())


class TimedStep(NamedTuple):
    """One decode step's time, and the least that it had to read and compute."""

    seconds: float
    bytes: float
    flops: float


class EngineWorkload:
    """Sends random requests to an engine, times them, and counts their work.

    With several ranks, it counts the whole model's work against all of their devices.
    """

    def __init__(self, engine: Engine, seed: int) -> None:
        self._engine, executor = engine, engine.executor
        if isinstance(executor, DistributedExecutor):
            own, self._model = executor.runner.model, executor.whole
            self.backend = executor.runner.backend
            self._devices = (
                executor.control.parallel_config.size if self.backend.device_memory else 1
            )
        else:
            assert isinstance(executor, ModelRunner)
            self.backend, self._model, self._devices = executor.backend, executor.model, 1
            own = executor.model
        self._weight_bytes = _weight_bytes(self._model, own, self.backend.dtype.itemsize)
        self._samples = _sample_matrices(own)
        self._random = np.random.default_rng(seed)
        self._ids = itertools.count()

    def limits(self) -> DeviceLimits:
        limits = measure_limits(self.backend, self._samples)
        return DeviceLimits(*(self._devices * limit for limit in limits))

    def run(self, count: int, input_len: int, params: SamplingParams) -> WorkloadRun:
        """Time requests that arrive at once.

        Their prompts are new, so the prefix cache is no help.
        """
        engine, steps = self._engine, {}
        requests = [self._request(input_len, params) for _ in range(count)]
        start = time.perf_counter()
        for request in requests:
            engine.add(request)
        while engine.busy:
            self._step()
            if engine.in_flight and (plan := engine.in_flight[-1][0]).number not in steps:
                steps[plan.number] = plan.counts, engine.scheduler.table.computed[plan.slots]
        seconds = time.perf_counter() - start
        work = [self._work(*step) for step in steps.values()]
        return WorkloadRun(seconds, *np.array(work, np.float64).T)

    def decode(
        self, count: int, input_len: int, params: SamplingParams, wanted: int
    ) -> list[TimedStep]:
        """Times steps in which each of `count` sequences takes one token.

        There are fewer than `wanted` if they cannot all run together for that long.
        """
        engine, ones = self._engine, np.ones(count, np.int64)
        requests = [self._request(input_len, params) for _ in range(count)]
        for request in requests:
            engine.add(request)
        times: list[float] = []
        ends = []
        # The first interval may still hold a prompt's work, which a GPU finishes late.
        while len(times) <= wanted + 1 and len(engine.scheduler.sequences) == count:
            self._step()
            now = time.perf_counter()
            if not engine.in_flight:  # it has waited for a long step, and not planned the next
                continue
            reached = engine.scheduler.table.computed[engine.in_flight[-1][0].slots]
            if len(reached) == count and (reached > input_len).all():
                times.append(now)
                ends.append(reached)
            elif times or not (reached <= input_len).any():
                break  # one was preempted, or the rest were never let in
        for request in requests:
            engine.abort(request.id)
        while engine.busy:
            self._step()
        spans = zip(np.diff(times[1:]).tolist(), ends[1:], strict=False)
        return [TimedStep(seconds, *self._work(ones, reached)) for seconds, reached in spans]

    def decode_work(self, count: int, context: int) -> tuple[float, float]:
        """The bytes and FLOPs of one more token for `count` sequences."""
        return self._work(np.ones(count, np.int64), np.full(count, context + 1))

    def _step(self) -> None:
        step = self._engine.step()
        if step and (step.finishes == Finish.ERROR).any():
            raise InvalidRequest("The model's scores are not finite. Try --dtype float32.")

    def _request(self, input_len: int, params: SamplingParams) -> Request:
        limits = self._engine.limits
        if self._engine.input_encoder:
            raise InvalidRequest("This is an encoder-decoder model. Time it with `gateway bench`.")
        prompt = self._random.integers(limits.vocab_size, size=input_len, dtype=np.int32)
        request = Request(next(self._ids), prompt, params)
        if limits.max_length(request) < (wanted := input_len + (params.max_tokens or 0)):
            raise InvalidRequest(
                f"Input and output have {wanted:,} tokens, but the context length or the KV pool "
                f"allows {limits.max_length(request):,}."
            )
        return request

    def _work(self, counts: NDArray[np.int64], ends: NDArray[np.int64]) -> tuple[float, float]:
        """The bytes and FLOPs of sequences that reach `ends` by `counts` tokens each."""
        backend, model = self.backend, self._model
        body, head = model.parameters, model.head.matrix.parameters
        tokens, state = int(counts.sum()), sum(shape.size for shape in model.states)
        size = self._weight_bytes + 2 * STATE_ITEMSIZE * state * len(counts)
        flops = 2 * (body * tokens + head * len(counts)) + SCAN_FLOPS * state * tokens
        for shape in _attended(model):
            window = shape.window or int(ends.max())
            keys = int(np.minimum(ends, window + counts - 1).sum())
            pairs = int((_pairs(ends, window) - _pairs(ends - counts, window)).sum())
            size += keys * shape.width * backend.kv_dtype.itemsize
            flops += 2 * pairs * shape.heads * (shape.head_size + shape.value_size)
        return size, flops


def _attended(model: Model) -> list[AttentionShape]:
    if not model.is_capturable:  # it is not made of our layers
        return attention_shapes(model.caches)
    return [shape for block in model.decoder.blocks for shape in attended_shapes(block.attention)]


def _weight_bytes(whole: Model, own: Model, plain: int) -> int:
    """The bytes of the weights that multiply a token. This rank's part shows what each takes."""
    body = head = float(plain)
    if own.is_capturable:  # it is made of our layers
        body = sum(share * _bytes(matrix, plain) for matrix, share in _body(own)) / own.parameters
        head = _bytes(_table(own), plain) / _table(own).parameters
    return round(whole.parameters * body + whole.head.matrix.parameters * head)


def _sample_matrices(own: Model) -> list[Matrix]:
    """The matrices to time: the layers' largest, and the vocabulary's, whose format may differ."""
    if not own.is_capturable:
        return []
    single = (matrix for matrix, share in _body(own) if share == 1 and matrix.count == 1)
    return [max(single, key=lambda matrix: matrix.parameters), _table(own)]


def _body(own: Model) -> list[tuple[Matrix, float]]:
    return [each for block in own.decoder.blocks for each in _used(block)]


def _table(own: Model) -> Matrix:
    return (own.embedding if isinstance(own.head, AbsentEmbedding) else own.head).matrix


def _used(layer: object, share: float = 1) -> Iterator[tuple[Matrix, float]]:
    """The matrices within a layer, and the share of each that one token uses."""
    if isinstance(layer, Linear) and not isinstance(layer, Embedding):
        yield layer.matrix, share
    elif isinstance(layer, Mixture):
        yield from _used(tuple(part for part in vars(layer).values() if part is not layer.experts))
        yield from _used(layer.experts, layer.routing.chosen / layer.router.outputs)
    elif isinstance(layer, Linears):
        yield from _used(tuple(layer.layers), share)
    elif isinstance(layer, tuple | Block | Mixer | Mlp | PerLayerEmbedding):
        for part in layer if isinstance(layer, tuple) else vars(layer).values():
            yield from _used(part, share)


def _bytes(matrix: Matrix, plain: int) -> int:
    """A matrix's bytes without padding, which is no part of the least work."""
    return min(matrix.nbytes, matrix.parameters * plain)


def _pairs(lengths: NDArray[np.int64], window: int) -> NDArray[np.int64]:
    """How many keys the first `lengths` queries of a sequence see, together."""
    growing = np.minimum(lengths, window)
    return np.asarray(growing * (growing + 1) // 2 + (lengths - growing) * window)
