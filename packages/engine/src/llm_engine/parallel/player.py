"""Carries out rank 0's commands on another rank."""

import gc
import queue
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from llm_engine.execution.runner import Runner
from llm_engine.models.lora import AdapterLibrary
from llm_engine.parallel.follower import Follower
from llm_engine.parallel.messages import Answer, Forward, Sample
from llm_engine.parallel.team import RankFailure, start_thread
from llm_engine.scheduling.plan import Result
from llm_proto.adapters import Adapter
from llm_proto.errors import InvalidRequest

_SIDE_THREADS = 4  # as many as ask: two load KV, one saves it, and one reads adapters


class Player:
    """One thread queues the steps, one waits for their ends, and others work beside them."""

    def __init__(self, team: Follower, runner: Runner, library: AdapterLibrary) -> None:
        self._team, self._runner, self._library = team, runner, library
        self._in_flight: queue.SimpleQueue[Callable[[], Result]] = queue.SimpleQueue()
        self._adapters: dict[int, Adapter] = {}  # by rank 0's numbers

    def play(self) -> NoReturn:
        gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
        for work in [self._finish] + [self._answer] * _SIDE_THREADS:
            start_thread(self._repeat, work)
        self._repeat(self._step)
        raise RankFailure(self._team.failure)

    def _step(self) -> None:
        forward: Forward = self._team.commands.get()
        self._team.steps_begun += 1
        plan = forward.plan
        plan.new_adapters = [(place, self._own(new)) for place, new in plan.new_adapters]
        for number in forward.dropped_adapters:
            self._adapters.pop(number, None)
        self._runner.forward(plan)
        sample: Sample = self._team.commands.get()
        self._in_flight.put(self._runner.sample(plan, sample.masks))

    def _own(self, adapter: Adapter) -> Adapter:
        found = next(own for own in list(self._adapters.values()) if own.digest == adapter.digest)
        return replace(adapter, weights=found.weights)

    def _repeat(self, work: Callable[[], None]) -> None:
        try:
            self._runner.backend.activate()
            while True:
                work()
        except Exception as error:
            self._team.blame(error)

    def _finish(self) -> None:
        team, result = self._team, self._in_flight.get()()
        if team.rank == team.layout.reporter:
            team.send(result)
        team.steps_finished += 1
        team.notify()

    def _answer(self) -> None:
        ask = self._team.asks.get()
        works: dict[str, Callable[..., Any]] = {
            "read": self._read,
            "write": self._write,
            "adapter": self._load,
        }
        self._team.send(Answer(ask.number, works[ask.what](*ask.arguments)))

    def _read(self, after: int, blocks: list[int]) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        self._team.wait_for(lambda: self._team.steps_finished >= after)
        data = np.empty((len(blocks), self._runner.block_bytes), np.uint8)
        return data, self._runner.read_blocks(blocks, data)

    def _write(self, after: int, blocks: list[int], data: NDArray[np.uint8]) -> None:
        self._team.wait_for(lambda: self._team.steps_finished >= after)
        self._runner.write_blocks(blocks, data)

    def _load(self, number: int, adapter: Adapter) -> tuple[str, str | None, str | None] | None:
        try:
            self._adapters[number] = self._library.load(adapter)
        except InvalidRequest as refusal:
            return str(refusal), refusal.field, refusal.code
        return None
