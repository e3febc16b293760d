"""The messages between rank 0 and the other ranks. `codec.py` has their bytes."""

from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_engine.backends.shared_memory import SegmentHandle
from llm_engine.scheduling.output import GrammarBitmask, ModelRunnerOutput, SchedulerOutput


class _Tagged(msgspec.Struct, tag=True, array_like=True, forbid_unknown_fields=True):
    pass


class RankHello(_Tagged):
    """A rank's first message, which asks to join."""

    rank: int
    node: int
    terms: dict[str, str]  # what must be the same for all ranks, by the name that a user knows


class RankWelcome(_Tagged):
    """Rank 0's answer to `RankHello`, once all ranks have joined."""

    nodes: list[int]  # of each rank
    host: str  # rank 0's address
    ring: SegmentHandle | None


class RankHeartbeat(_Tagged):
    """A sign of life, with the counters that show which rank holds a step up."""

    progress: tuple[int, ...]


class Shutdown(_Tagged):
    """Ends every rank."""

    failure: str | None


class RankSummary(NamedTuple):
    """What rank 0 must know of each rank's part of the model."""

    weights_digest: bytes
    block_bytes: int


StartupValue = bool | int | str | dict[str, str] | RankSummary


class AllGather(_Tagged):
    """An exchange at start-up. A rank sends its own value, and rank 0 answers with all."""

    values: list[StartupValue]


class ShmRingNotice(_Tagged):
    """The place of another message in shared memory."""

    start: int
    size: int


class ExecuteModel(_Tagged):
    """Starts a step's forward pass. Its `SampleTokens` comes next."""

    plan: SchedulerOutput


class SampleTokens(_Tagged):
    """Starts a step's sampling."""

    masks: GrammarBitmask | None


class StepFinished(_Tagged):
    """A step's result, from the last stage of a pipeline."""

    result: ModelRunnerOutput


class ReadBlocks(_Tagged):
    """Asks for a rank's parts of KV blocks."""

    blocks: list[int]


class BlocksRead(_Tagged):
    """The result of `ReadBlocks`, with a row for each block."""

    data: NDArray[np.uint8]
    is_finite: NDArray[np.bool_]


class WriteBlocks(_Tagged):
    """Fills a rank's parts of KV blocks. Its result is None."""

    blocks: list[int]
    data: NDArray[np.uint8]


class ExecuteCommand(_Tagged):
    """Runs the handler of an engine command."""

    command: bytes  # as `llm_proto.commands` encodes it, so that no command is listed here
    is_between_steps: bool


class CommandDone(_Tagged):
    """The result of a command that succeeded."""

    reply: bytes


class CommandInvalid(_Tagged):
    """The result of a command that raised `InvalidRequest`."""

    message: str
    field: str | None
    code: str | None


class CommandUnavailable(_Tagged):
    """The result of a command that raised `Unavailable`."""

    message: str
    reason: str
    retry_after: float


RpcCall = ReadBlocks | WriteBlocks | ExecuteCommand
RpcResult = BlocksRead | CommandDone | CommandInvalid | CommandUnavailable | None


class RpcRequest(_Tagged):
    """Asks a rank for work that is no step."""

    number: int
    # The steps that the scheduler takes to be done. The rank first finishes those.
    after: int
    call: RpcCall


class RpcReply(_Tagged):
    """The answer to the `RpcRequest` of that number."""

    number: int
    result: RpcResult


Message = (
    RankHello
    | RankWelcome
    | RankHeartbeat
    | Shutdown
    | AllGather
    | ShmRingNotice
    | ExecuteModel
    | SampleTokens
    | StepFinished
    | RpcRequest
    | RpcReply
)
