"""Carries out rank 0's commands on another rank."""

import gc
import queue
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from llm_engine.execution.model_runner import ModelRunner
from llm_engine.models.lora import AdapterLibrary
from llm_engine.parallel.control.group import RankFailure, start_thread
from llm_engine.parallel.control.messages import ExecuteModel, RpcReply, SampleTokens
from llm_engine.parallel.control.worker import WorkerControl
from llm_engine.scheduling.output import ModelRunnerOutput
from llm_proto.adapters import Adapter
from llm_proto.errors import InvalidRequest

_SIDE_THREADS = 4  # as many as ask: two load KV, one saves it, and one reads adapters


class RankWorker:
    """One thread queues the steps, one waits for their ends, and others work beside them."""

    def __init__(
        self, control: WorkerControl, runner: ModelRunner, library: AdapterLibrary
    ) -> None:
        self._control, self._runner, self._library = control, runner, library
        self._in_flight: queue.SimpleQueue[Callable[[], ModelRunnerOutput]] = queue.SimpleQueue()
        self._adapters: dict[int, Adapter] = {}  # by rank 0's numbers

    def play(self) -> NoReturn:
        gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
        for work in [self._finish] + [self._answer] * _SIDE_THREADS:
            start_thread(self._repeat, work)
        self._repeat(self._step)
        raise RankFailure(self._control.failure)

    def _step(self) -> None:
        forward: ExecuteModel = self._control.commands.get()
        self._control.steps_begun += 1
        plan = forward.plan
        plan.new_adapters = [(place, self._own(new)) for place, new in plan.new_adapters]
        for number in forward.dropped_adapters:
            self._adapters.pop(number, None)
        self._runner.forward(plan)
        sample: SampleTokens = self._control.commands.get()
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
            self._control.blame(error)

    def _finish(self) -> None:
        control, result = self._control, self._in_flight.get()()
        if control.rank == control.layout.reporter:
            control.send(result)
        control.steps_finished += 1
        control.notify()

    def _answer(self) -> None:
        ask = self._control.asks.get()
        works: dict[str, Callable[..., Any]] = {
            "read": self._read,
            "write": self._write,
            "adapter": self._load,
        }
        self._control.send(RpcReply(ask.number, works[ask.what](*ask.arguments)))

    def _read(self, after: int, blocks: list[int]) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        self._control.wait_for(lambda: self._control.steps_finished >= after)
        data = np.empty((len(blocks), self._runner.block_bytes), np.uint8)
        return data, self._runner.read_blocks(blocks, data)

    def _write(self, after: int, blocks: list[int], data: NDArray[np.uint8]) -> None:
        self._control.wait_for(lambda: self._control.steps_finished >= after)
        self._runner.write_blocks(blocks, data)

    def _load(self, number: int, adapter: Adapter) -> tuple[str, str | None, str | None] | None:
        try:
            self._adapters[number] = self._library.load(adapter)
        except InvalidRequest as refusal:
            return str(refusal), refusal.field, refusal.code
        return None
