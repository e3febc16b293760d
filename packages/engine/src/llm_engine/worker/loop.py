"""Runs the engine on a thread of its own, so that the network never waits for a step."""

import itertools
import math
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from llm_engine.commands.base import find_handler
from llm_engine.decoding.structured_output import Matcher
from llm_engine.engine import Engine
from llm_engine.execution.host_block_pool import HostBlockPool
from llm_engine.scheduling.cache.block_pool import BlockKey
from llm_engine.worker.calibration import CostCalibrator
from llm_proto.adapters import Adapter
from llm_proto.commands import Command, ReplyT
from llm_proto.errors import InvalidRequest, Unavailable
from llm_proto.request import Request
from llm_proto.step import Step

_PROBE_SECONDS = 2.0
_KEPT = 64  # one place in so many of the queue is kept for small calls

T = TypeVar("T")
Decided = Callable[[Unavailable | None], object]
CacheChanged = Callable[[dict[BlockKey, bool]], object]


class EngineLoop:
    """Steps the engine, and between steps does the work that another thread has queued.

    `run` is for the engine's thread, and the other methods for one other thread.
    """

    def __init__(self, engine: Engine, max_waiting: int, needs_costs: bool = False) -> None:
        self.engine = engine
        self._calibrator, self._probed_at = CostCalibrator(engine), -math.inf
        if needs_costs or engine.scheduler.policy.needs_costs:
            self._calibrator.calibrate()
        engine.scheduler.enable_fairness()
        self.stats = engine.scheduler.stats
        self.turn: int | None = None  # of the loop; None while it sleeps
        self._emit: Callable[[Step], object]
        self._max_waiting = max_waiting
        # What to do between steps. `submit` bounds it.
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._side_thread = ThreadPoolExecutor(1, thread_name_prefix="commands")
        self._submitted = self._added = self._counted = 0

    def submit(
        self,
        requests: Sequence[Request],
        matchers: Sequence[Matcher | None],
        arrived: float,
        alone: bool,
        decided: Decided,
    ) -> None:
        """Queue the requests of one call, or raise a refusal that is known at once.

        The engine's thread then calls `decided` with the policy's refusal or None, before any step
        has a token of theirs.
        """
        for request in requests:
            self.engine.check(request)
        waiting = self.stats.waiting + self._submitted - self._counted
        # Those from a lost worker were accepted once, and must not compete with new ones for room.
        most = self._max_waiting * (1 if requests[0].output is None else 2)
        kept = min(len(requests) - 1, most // _KEPT, waiting)
        if waiting + len(requests) + kept > most and not alone:
            raise Unavailable(
                f"The worker's queue is full: {waiting:,} requests wait, and --max-num-queued-reqs "
                f"is {self._max_waiting:,}. Try again later.",
                "queue_full",
            )
        self._submitted += len(requests)
        self._inbox.put(partial(self._add, requests, matchers, arrived, alone, decided))

    def post(self, work: Callable[[], object]) -> None:
        """Run `work` between two steps. Any thread may call it."""
        self._inbox.put(work)

    def abort(self, request_id: int) -> None:
        self._inbox.put(partial(self.engine.abort, request_id))

    def execute(self, command: Command[ReplyT]) -> Future[ReplyT]:
        """Start a command. The future has its reply, or its `InvalidRequest` or `Unavailable`.

        Unless it runs beside the steps, it keeps its place among the calls of `submit`.
        """
        reply: Future[ReplyT] = Future()
        reply.set_running_or_notify_cancel()  # later requests count on it, even if nobody waits
        try:
            if find_handler(command).when == "beside_steps":
                return self._beside_steps(partial(self.engine.execute, command))
            self._inbox.put(partial(self._execute, command, reply))
        except InvalidRequest as refusal:
            reply.set_exception(refusal)
        return reply

    def load_adapter(self, adapter: Adapter) -> Future[Adapter]:
        """Run `Engine.load_adapter` beside the steps."""
        return self._beside_steps(partial(self.engine.load_adapter, adapter))

    def watch_cache(self, tell: CacheChanged) -> None:
        """Give `tell` all that the prefix cache has. From then on, `run` reports its changes."""
        self._inbox.put(lambda: tell(self.engine.scheduler.kv_cache.pool.watch()))

    def tend_memory(self) -> None:
        """Fit a pool in host memory to what is free. Call it often, even with nothing to do."""
        if isinstance(pool := self.engine.scheduler.kv_cache.pool, HostBlockPool):
            self._inbox.put(partial(self._tend_memory, pool))

    def isolate(self, done: Callable[[], object]) -> None:
        """Drain the engine, and call `done`. Until `end_isolation`, only what is `alone` runs."""
        self._inbox.put(partial(self._isolate, done))

    def end_isolation(self) -> None:
        self._inbox.put(self.engine.scheduler.waiting.end_isolation)

    def run(self, emit: Callable[[Step], object], changed: CacheChanged) -> None:
        """Step for ever. With nothing to do, it sleeps."""
        engine, self._emit, step, is_stuck = self.engine, emit, None, False
        for turn in itertools.count():
            # Before the step's tokens: by the time that a reply ends, its prefix can be found.
            if changes := engine.scheduler.kv_cache.pool.take_changes():
                changed(changes)
            if step:
                emit(step)
            self.stats, self._counted, step = engine.scheduler.stats, self._added, None
            self.turn = turn if engine.busy and not is_stuck else None
            if engine.busy and not is_stuck and self._inbox.empty():
                step = engine.step()
                # Only the end of a transfer can then let anything run.
                is_stuck = step is None and engine.awaits_transfer
            else:
                self._inbox.get()()
                is_stuck = False

    def _beside_steps(self, work: Callable[[], T]) -> Future[T]:
        """Start `work` on the side thread. An error that is no refusal fails the engine's too."""

        def pass_failure_on(done: Future[T]) -> None:
            error = None if done.cancelled() else done.exception()
            if error is not None and not isinstance(error, InvalidRequest | Unavailable):
                self.post(done.result)

        (running := self._side_thread.submit(work)).add_done_callback(pass_failure_on)
        return running

    def _tend_memory(self, pool: HostBlockPool) -> None:
        pool.follow_free_memory()
        scheduler = self.engine.scheduler
        if scheduler.kv_cache.transfers is not None and not scheduler.sequences:
            longest_load = scheduler.kv_cache.blocks_for(scheduler.limits.max_model_len)
            while self._inbox.empty() and pool.prefault(longest_load):
                pass

    def _isolate(self, done: Callable[[], object]) -> None:
        self.engine.scheduler.waiting.isolate()
        self.engine.drain(self._emit)
        done()

    def _execute(self, command: Command[ReplyT], reply: Future[ReplyT]) -> None:
        try:
            reply.set_result(self.engine.execute(command, self._emit))
        except (InvalidRequest, Unavailable) as refusal:
            reply.set_exception(refusal)

    def _add(
        self,
        requests: Sequence[Request],
        matchers: Sequence[Matcher | None],
        arrived: float,
        alone: bool,
        decided: Decided,
    ) -> None:
        self._added += len(requests)
        try:
            self.engine.add_all(requests, matchers, arrived, alone)
        except Unavailable as refusal:
            decided(refusal)
            # After a slow spell the cost model could refuse all, and so never learn better.
            if not self.engine.busy and time.monotonic() > self._probed_at + _PROBE_SECONDS:
                self._probed_at = time.monotonic()
                self._calibrator.add()
        else:
            decided(None)
