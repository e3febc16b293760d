"""Runs the engine on a thread of its own, so that the network never waits for a step."""

import math
import queue
import time
from collections.abc import Callable, Sequence
from functools import partial

from llm_engine.decoding.guides import Matcher
from llm_engine.engine import Engine
from llm_engine.worker.probes import Probes
from llm_proto.errors import Unavailable
from llm_proto.request import Request
from llm_proto.step import Step

_PROBE_SECONDS = 2.0

Decided = Callable[[Unavailable | None], object]


class EngineLoop:
    """`run` is for the engine's thread, and the other methods for one other thread."""

    def __init__(self, engine: Engine, max_waiting: int) -> None:
        self.engine = engine
        self._probes, self._probed_at = Probes(engine), -math.inf
        if engine.scheduler.policy.needs_costs:
            self._probes.calibrate()
        self.stats = engine.scheduler.stats
        self._max_waiting = max_waiting
        # What to do between steps, or None to stop. `submit` bounds it.
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._submitted = self._added = self._counted = 0

    def submit(
        self,
        requests: Sequence[Request],
        matchers: Sequence[Matcher | None],
        arrived: float,
        decided: Decided,
    ) -> None:
        """Raises what can be known at once. Else the engine's thread calls `decided`, before any
        step has a token of theirs, with the policy's refusal or None."""
        for request in requests:
            self.engine.limits.check(request)
        waiting = self.stats.waiting + self._submitted - self._counted
        if waiting + len(requests) > self._max_waiting:
            raise Unavailable(
                f"The worker's queue is full: {waiting:,} requests wait, and --max-num-queued-reqs "
                f"is {self._max_waiting:,}. Try again later.",
                "queue_full",
            )
        self._submitted += len(requests)
        self._inbox.put(partial(self._add, requests, matchers, arrived, decided))

    def abort(self, request_id: int) -> None:
        self._inbox.put(partial(self.engine.abort, request_id))

    def reset_prefix_cache(self) -> None:
        self._inbox.put(self.engine.scheduler.blocks.pool.forget)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, emit: Callable[[Step], None]) -> None:
        """Step until stopped. With nothing to do, it sleeps."""
        engine = self.engine
        while True:
            self.stats, self._counted = engine.scheduler.stats, self._added
            if engine.busy and self._inbox.empty():
                if step := engine.step():
                    emit(step)
            elif command := self._inbox.get():
                command()
            else:
                return

    def _add(
        self,
        requests: Sequence[Request],
        matchers: Sequence[Matcher | None],
        arrived: float,
        decided: Decided,
    ) -> None:
        self._added += len(requests)
        try:
            self.engine.add_all(requests, matchers, arrived)
        except Unavailable as refusal:
            decided(refusal)
            # A model that a slow spell has made gloomy would refuse all, and so never learn better.
            if not self.engine.busy and time.monotonic() > self._probed_at + _PROBE_SECONDS:
                self._probed_at = time.monotonic()
                self._probes.add()
        else:
            decided(None)
