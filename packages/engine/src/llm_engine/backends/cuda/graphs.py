"""CUDA graphs of a step, in buckets of sizes: whole, or in pieces around what none can hold."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from llm_engine.backends.buffers import Batch
from llm_engine.backends.cuda.driver import Driver, GraphCapture

Launch = Callable[[], None]

# Beyond these, a step outlasts the launching of its ops one by one.
_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, 1025, 64))
_MIXED_SIZES = (16, 32, 64, 96, *range(128, 512, 64), *range(512, 1025, 128))
_FEW_SEQUENCES = 128  # the output head takes about as long for this many rows as for one


class Bucket(NamedTuple):
    """The sizes that one captured graph serves. A mixed step has more tokens than sequences."""

    mixed: bool
    tokens: int
    sequences: int


def buckets(tokens: int, sequences: int) -> list[Bucket]:
    """Returns the buckets for steps of up to so many tokens and sequences, smallest first."""
    found = {
        Bucket(False, size, size) for size in (min(n, tokens, sequences) for n in _DECODE_SIZES)
    }
    for size in (min(n, tokens) for n in _MIXED_SIZES):
        entries = {min(size - 1, sequences, most) for most in (_FEW_SEQUENCES, size)}
        found |= {Bucket(True, size, count) for count in entries if count}
    return sorted(found)


class PiecewiseGraph:
    """A step as it is captured: graphs, and between them what is launched anew each time."""

    def __init__(self, start_graph: Callable[[], GraphCapture]) -> None:
        self.launches: list[Launch] = []
        self._start_graph = start_graph
        self._capture = start_graph()

    def interrupt(self, launch: Launch) -> None:
        """Breaks the graph for `launch`, which may use no tensor allocated during the capture."""
        self.end()
        self.launches.append(launch)
        self._capture = self._start_graph()

    def end(self) -> None:
        self.launches.append(self._capture.end())


class CudaGraphRunner:
    """Runs a step in the smallest bucket that holds it, or eagerly if none does.

    The graphs share one pool, and so overwrite each other's memory. That is safe because each ends
    by copying its results out.
    """

    def __init__(
        self, step: Callable[[Batch], tuple[Tensor, ...]], batch: Batch, is_trial: bool
    ) -> None:
        """A trial has only the largest bucket of each kind, which decide the pool's size."""
        self._step = step
        self._batch = batch
        self._launches: dict[Bucket, list[Launch]] = {}
        every = buckets(len(batch.token_ids), len(batch.slots))
        self._buckets = [bucket for bucket in every if not (bucket.mixed and batch.singles)]
        if is_trial:
            self._buckets = list({bucket.mixed: bucket for bucket in self._buckets}.values())
        _, tokens, sequences = map(max, zip(*self._buckets, strict=True))
        self._results = step(batch.first(tokens, sequences))

    def capture(self, driver: Driver, announce: Callable[[PiecewiseGraph | None], None]) -> None:
        """Captures each bucket, on an empty batch. `announce` is told which one is under way."""
        # Largest first, so that the others fit in the memory that it leaves.
        order = sorted(self._buckets, key=lambda bucket: bucket[1:], reverse=True)
        with driver.capturing() as start_graph:
            for bucket in tqdm(order, "Capturing graphs", leave=False, disable=None):
                batch = self._batch.first(bucket.tokens, bucket.sequences)
                self._step(batch)  # cuBLAS may not set itself up within a capture
                announce(graph := PiecewiseGraph(start_graph))
                try:
                    self._keep(self._step(batch))
                finally:
                    announce(None)
                    graph.end()
                self._launches[bucket] = graph.launches

    def __call__(self, tokens: int, sequences: int) -> tuple[Tensor, ...]:
        mixed = tokens > sequences
        for bucket in self._buckets:
            if bucket.mixed == mixed and bucket.tokens >= tokens and bucket.sequences >= sequences:
                for launch in self._launches[bucket]:
                    launch()
                return self._results
        return self._step(self._batch.first(tokens, sequences))

    def _keep(self, results: tuple[Tensor, ...]) -> None:
        for kept, result in zip(self._results, results, strict=True):
            kept[: len(result)].copy_(result)
