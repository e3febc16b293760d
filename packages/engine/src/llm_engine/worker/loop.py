"""Runs the engine on a thread of its own, so that the network never waits for a step."""

import queue
from collections.abc import Callable, Sequence

from llm_engine.engine import Engine
from llm_proto.errors import Unavailable
from llm_proto.request import Request
from llm_proto.step import Step


class EngineLoop:
    """`run` is for the engine's thread, and the other methods for one other thread."""

    def __init__(self, engine: Engine, max_waiting: int) -> None:
        self.engine = engine
        self.stats = engine.scheduler.stats
        self._max_waiting = max_waiting
        # A request to add, an id to abort, or None to stop. `submit` bounds it.
        self._inbox: queue.SimpleQueue[Sequence[Request] | int | None] = queue.SimpleQueue()
        self._submitted = self._taken = 0

    def submit(self, requests: Sequence[Request]) -> None:
        """Accept all the requests, or raise and accept none."""
        for request in requests:
            self.engine.limits.check(request)
        waiting = self.stats.waiting + self._submitted - self._taken
        if waiting + len(requests) > self._max_waiting:
            raise Unavailable(
                f"The worker's queue is full: {waiting:,} requests wait, and --max-num-queued-reqs "
                f"is {self._max_waiting:,}. Try again later."
            )
        self._submitted += len(requests)
        self._inbox.put(requests)

    def abort(self, request_id: int) -> None:
        self._inbox.put(request_id)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, emit: Callable[[Step], None]) -> None:
        """Step until stopped. With nothing to do, it sleeps."""
        engine, taken = self.engine, 0
        while True:
            while not (engine.busy and self._inbox.empty()):
                self.stats, self._taken = engine.scheduler.stats, taken
                command = self._inbox.get()
                if command is None:
                    return
                if isinstance(command, int):
                    engine.abort(command)
                else:
                    for request in command:
                        engine.add(request)
                    taken += len(command)
            if step := engine.step():
                emit(step)
            self.stats, self._taken = engine.scheduler.stats, taken
