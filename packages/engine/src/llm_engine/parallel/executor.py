"""The executor of several ranks, on rank 0: every rank carries out each plan."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_engine.commands.base import WaitForReplies, find_handler
from llm_engine.execution.model_runner import ModelRunner
from llm_engine.models.base import Model
from llm_engine.parallel.control.driver import DriverControl
from llm_engine.parallel.control.messages import (
    BlocksRead,
    CommandDone,
    CommandInvalid,
    CommandUnavailable,
    ExecuteCommand,
    ExecuteModel,
    ReadBlocks,
    RpcResult,
    SampleTokens,
    WriteBlocks,
)
from llm_engine.scheduling.output import (
    DraftTokenIds,
    GrammarBitmask,
    ModelRunnerOutput,
    SchedulerOutput,
)
from llm_proto.commands import Command, ReplyT, decode_reply, encode_command
from llm_proto.errors import InvalidRequest, Unavailable


class DistributedExecutor:
    """The executor on rank 0, which broadcasts each step to all ranks.

    A stored KV block joins the ranks' parts of it, in rank order.
    """

    def __init__(
        self, control: DriverControl, runner: ModelRunner, whole: Model, block_bytes: Sequence[int]
    ) -> None:
        """`whole` is the undivided model's outline, and `block_bytes` has each rank's part."""
        self.control, self.runner, self.whole = control, runner, whole
        self.stages = control.parallel_config.pipeline
        self.block_bytes = sum(block_bytes)
        self._edges = np.cumsum(block_bytes[:-1])
        weakref.finalize(self, control.end)

    def forward(self, plan: SchedulerOutput) -> Callable[[], DraftTokenIds] | None:
        with self._together():
            self.control.steps_begun += 1
            self.control.broadcast(ExecuteModel(without_text(plan)))
            return self.runner.forward(plan)

    def sample(
        self, plan: SchedulerOutput, masks: GrammarBitmask | None
    ) -> Callable[[], ModelRunnerOutput]:
        control = self.control
        with self._together():
            control.broadcast(SampleTokens(masks))
            own = self.runner.sample(plan, masks)

        def result() -> ModelRunnerOutput:
            with self._together():
                found = own()
                control.steps_finished += 1
                if control.parallel_config.reporter:
                    control.wait_for(lambda: control.results)
                    found = control.results.popleft()
            return found

        return result

    def read_blocks(self, blocks: list[int], into: NDArray[np.uint8]) -> NDArray[np.bool_]:
        own, *others = self._parts(into)
        wait = self.control.call([ReadBlocks(blocks)] * len(others))
        finite = self.runner.read_blocks(blocks, data := np.empty(own.shape, np.uint8))
        own[:] = data
        for part, read in zip(others, wait(), strict=True):
            assert isinstance(read, BlocksRead)
            part[:], finite = read.data, finite & read.is_finite
        return finite

    def write_blocks(self, blocks: list[int], data: NDArray[np.uint8]) -> None:
        own, *others = self._parts(data)
        wait = self.control.call([WriteBlocks(blocks, part) for part in others])
        self.runner.write_blocks(blocks, np.ascontiguousarray(own))
        wait()

    def start_command(self, command: Command[Any]) -> WaitForReplies:
        """Start a command on the other ranks, and return a function that waits for them."""
        call = ExecuteCommand(encode_command(command), find_handler(command).when != "beside_steps")
        wait = self.control.call([call] * len(self.control.others))
        return lambda: [_reply(command, rank, result) for rank, result in enumerate(wait(), 1)]

    def explain_stall(self) -> str:
        name = self.control.slowest_rank()
        return f" {name} holds the others up." if name else ""

    def close(self, failure: str | None) -> None:
        self.control.end(failure)

    def _parts(self, data: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        return np.split(data.reshape(-1, self.block_bytes), self._edges, axis=1)

    @contextmanager
    def _together(self) -> Iterator[None]:
        """End all ranks if the block fails, and let out nothing computed after any failure."""
        self.control.check()
        try:
            yield
        except Exception as error:
            self.control.blame(error)
        self.control.check()


def without_text(plan: SchedulerOutput) -> SchedulerOutput:
    """The plan without its users' text, which only rank 0 reads.

    A schema or a stop string may be large, or hold what MessagePack cannot: a lone surrogate, or
    an integer of over 64 bits.
    """
    if not plan.arrivals:
        return plan
    shared = copy.copy(plan)
    shared.arrivals = []
    for arrival in plan.arrivals:
        params = copy.copy(arrival.request.params)
        params.structured_outputs = params.stop = params.bad_words = None
        request = replace(arrival.request, params=params, cache_salt=None, tenant="")
        shared.arrivals.append(arrival._replace(request=request))
    return shared


def _reply(command: Command[ReplyT], rank: int, result: RpcResult) -> ReplyT:
    where = f"(That is on rank {rank}.)"
    if isinstance(result, CommandInvalid):
        raise InvalidRequest(f"{result.message} {where}", result.field, result.code)
    if isinstance(result, CommandUnavailable):
        raise Unavailable(f"{result.message} {where}", result.reason, result.retry_after)
    assert isinstance(result, CommandDone)
    return decode_reply(command, result.reply)
