"""Chooses a worker for a prompt. It does no I/O."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from llm_proto.hashes import block_hashes, request_root
from llm_proto.request import Request
from llm_proto.wire import messages

# Loads are counted in running requests.
_WAITING = 3.0  # for one that waits
_FULL_POOL = 8.0  # for a full KV pool; it goes with the square of the share in use
_ISOLATED = 1e6  # while a group runs alone there
_TOKENS = 16  # so many cached tokens are worth one
_SPREAD, _SPREAD_SHARE = 4.0, 0.25  # how far above the least load a prefix may draw a request


@dataclass(eq=False)
class WorkerLoad:
    """What is known of one worker's load and prefix cache."""

    fingerprint: bytes = b""
    block_size: int = 16
    prefixes: set[bytes] = field(default_factory=set)  # block hashes
    is_sparse: bool = False  # they are only those of a recurrent state's checkpoints
    load: float = 0.0
    turn: int = 0  # when it was last chosen
    _own: int = 0  # this gateway's requests there
    _others: float = 0.0

    def on_heartbeat(self, beat: messages.Heartbeat) -> None:
        usage = 1 - beat.free_blocks / beat.total_blocks if beat.total_blocks else 0
        others = max(beat.running + beat.waiting - self._own, 0) + (_WAITING - 1) * beat.waiting
        self._others = others + _FULL_POOL * usage**2 + _ISOLATED * beat.isolated
        self.count(self._own)

    def count(self, own: int) -> None:
        """Set how many requests this gateway has there. Heartbeats are too rare for a burst."""
        self._own, self.load = own, own + self._others


class RoutableWorker(Protocol):
    """What the router needs of a worker."""

    worker_load: WorkerLoad


WorkerT = TypeVar("WorkerT", bound=RoutableWorker)


class Router(Generic[WorkerT]):
    """Chooses among workers by `--routing-policy`."""

    def __init__(self, policy: str) -> None:
        self._choose: Callable[[Sequence[WorkerT], Request], WorkerT] = {
            "prefix": _by_prefix,
            "load": _by_load,
            "round-robin": _by_turn,
        }[policy]
        self._turns = itertools.count(1)

    def choose(self, workers: Sequence[WorkerT], request: Request) -> WorkerT:
        chosen = self._choose(workers, request) if len(workers) > 1 else workers[0]
        chosen.worker_load.turn = next(self._turns)
        return chosen


def cached_tokens(workers: Sequence[RoutableWorker], request: Request) -> int:
    """Return the longest prefix of the prompt that any of the workers has cached."""
    most, by_fingerprint = 0, dict[bytes, _PromptHashes]()
    for worker_load in (worker.worker_load for worker in workers if worker.worker_load.prefixes):
        if (hashes := by_fingerprint.get(worker_load.fingerprint)) is None:
            hashes = by_fingerprint[worker_load.fingerprint] = _PromptHashes(request, worker_load)
        if hashes.may_have(worker_load.prefixes, most + worker_load.block_size):
            most = max(most, hashes.tokens_in(worker_load.prefixes))
    return most


def _by_turn(workers: Sequence[WorkerT], request: Request) -> WorkerT:
    return min(workers, key=lambda worker: worker.worker_load.turn)


def _by_load(workers: Sequence[WorkerT], request: Request) -> WorkerT:
    return min(workers, key=attrgetter("worker_load.load", "worker_load.turn"))


def _by_prefix(workers: Sequence[WorkerT], request: Request) -> WorkerT:
    best = _by_load(workers, request)
    least, most = best.worker_load.load, best.worker_load.load * (1 + _SPREAD_SHARE) + _SPREAD
    lowest, by_fingerprint = (least, best.worker_load.turn), dict[bytes, _PromptHashes]()
    for worker in workers:
        worker_load = worker.worker_load
        if worker_load.load > most or not worker_load.prefixes:
            continue
        if (hashes := by_fingerprint.get(worker_load.fingerprint)) is None:
            hashes = by_fingerprint[worker_load.fingerprint] = _PromptHashes(request, worker_load)
        prefixes, needed = worker_load.prefixes, (worker_load.load - lowest[0]) * _TOKENS
        if (encoded := hashes.encoded_in(prefixes)) or hashes.may_have(prefixes, needed):
            cached = encoded + hashes.tokens_in(prefixes)
            cost = worker_load.load - cached / _TOKENS, worker_load.turn
            if cost < lowest:
                best, lowest = worker, cost
    return best


class _PromptHashes:
    """A prompt's block hashes, for workers of one fingerprint. It hashes no more than it must."""

    def __init__(self, request: Request, worker_load: WorkerLoad) -> None:
        self._prompt = request.prompt[:-1]  # the last token is always computed
        self._size, self._is_sparse = worker_load.block_size, worker_load.is_sparse
        self._root = root = request_root(worker_load.fingerprint, request)
        self._encoded = request.input_length - len(request.prompt)
        self._media = request.media
        self._hashes = block_hashes(root, self._prompt[: 8 * self._size], self._size, self._media)
        self._backwards: list[bytes] = self._hashes[::-1]
        self._is_whole = len(self._hashes) < 8

    def encoded_in(self, prefixes: set[bytes]) -> int:
        """The tokens of the encoder's input, if that is cached. It lies under the root."""
        return self._encoded if self._encoded and self._root in prefixes else 0

    def may_have(self, prefixes: set[bytes], tokens: float) -> bool:
        """Tell whether so many tokens may be cached. This one lookup rules most workers out."""
        blocks = max(int(tokens // self._size), 1)
        if blocks > len(self._hashes):
            return not self._is_whole
        return self._is_sparse or self._hashes[blocks - 1] in prefixes

    def tokens_in(self, prefixes: set[bytes]) -> int:
        if not self._is_whole and (self._is_sparse or self._hashes[-1] in prefixes):
            start = len(self._hashes) * self._size
            rest = self._prompt[start:]
            self._hashes += block_hashes(self._hashes[-1], rest, self._size, self._media, start)
            self._backwards, self._is_whole = self._hashes[::-1], True
        if self._is_sparse:
            found = itertools.compress(
                itertools.count(), map(prefixes.__contains__, self._backwards)
            )
            missing = next(found, len(self._backwards))
        else:  # tails are evicted first, so what a worker has of a chain is its head
            missing = bisect.bisect_left(self._backwards, True, key=prefixes.__contains__)
        return (len(self._backwards) - missing) * self._size
