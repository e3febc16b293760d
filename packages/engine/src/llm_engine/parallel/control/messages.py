"""What ranks tell each other: metadata only. It is pickled, and read as a few plain types."""

import copy
import io
import pickle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_engine.backends.shared_memory import SegmentHandle
from llm_engine.scheduling.output import GrammarBitmask, SchedulerOutput
from llm_proto.adapters import Adapter
from llm_proto.sampling import SamplingParams


class RankHello(NamedTuple):
    rank: int
    node: int
    terms: dict[str, str]  # what must be the same for all ranks, by the name that a user knows


class RankWelcome(NamedTuple):
    """All have joined."""

    nodes: list[int]  # of each rank
    host: str  # rank 0's address
    ring: SegmentHandle | None


class RankHeartbeat(NamedTuple):
    progress: tuple[int, ...]


class Shutdown(NamedTuple):
    failure: str | None


class AllGather(NamedTuple):
    """A rank's part of an exchange, or all the parts."""

    value: Any


class ShmRingNotice(NamedTuple):
    """Another message is in shared memory."""

    start: int
    size: int


class ExecuteModel(NamedTuple):
    plan: SchedulerOutput
    dropped_adapters: list[int]


class SampleTokens(NamedTuple):
    masks: GrammarBitmask | None


class RpcRequest(NamedTuple):
    """For work beside the steps."""

    number: int
    what: str
    arguments: tuple[Any, ...]


class RpcReply(NamedTuple):
    number: int
    value: Any


_TYPES = {
    __name__: "RankHello RankWelcome RankHeartbeat Shutdown AllGather ShmRingNotice ExecuteModel "
    "SampleTokens RpcRequest RpcReply _array _same",
    "llm_engine.scheduling.output": "NewRequestData MediaChunk ScheduledDrafts GrammarBitmask "
    "SchedulerOutput PipelineProgress PromptSpan ModelRunnerOutput AcceptanceCounts",
    "llm_engine.scheduling.cost": "StepWork",
    "llm_proto.adapters": "Adapter",
    "llm_proto.media": "Media",
    "llm_proto.request": "LatencySLO Request",
    "llm_proto.step": "Logprobs",
    "llm_proto.sampling": "SamplingParams",
}


def _same(value: object) -> object:
    return value


def _array(data: bytearray, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(shape)


def _without_schema(params: SamplingParams) -> object:
    (own := copy.copy(params)).structured_outputs = None  # only rank 0 follows grammars
    return own.__reduce_ex__(5)


_REDUCERS: dict[type, Any] = {
    np.ndarray: lambda a: (_array, (bytearray(a.tobytes()), a.dtype.str, a.shape)),
    **dict.fromkeys(
        (np.bool_, np.int32, np.int64, np.float32, np.float64), lambda n: (_same, (n.item(),))
    ),
    Adapter: lambda a: (Adapter, (a.digest, a.source, a.revision)),  # each rank reads its weights
    SamplingParams: _without_schema,
}


def encode(message: object) -> bytes:
    pickler = pickle.Pickler(data := io.BytesIO(), 5)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(message)
    return data.getvalue()


def decode(data: bytes | bytearray | memoryview) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _TYPES.get(module, "").split():
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a message")
        return super().find_class(module, name)
