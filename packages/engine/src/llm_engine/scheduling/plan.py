"""What passes between the scheduler and the runner: metadata, never tensors."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_engine.scheduling.cost import Work
from llm_proto.request import Request, Tokens
from llm_proto.step import Logprobs


class Arrival(NamedTuple):
    """A sequence that takes a slot, for the first time or after a preemption."""

    slot: int
    request: Request
    tokens: Tokens
    computed: int


class PromptSpan(NamedTuple):
    """Rows of a step, from `row` on, that predict the prompt tokens `targets`."""

    slot: int
    row: int
    targets: Tokens
    width: int


@dataclass(eq=False)
class Plan:
    """One step: `counts[i]` tokens of the sequence in `slots[i]`, and what changed before it."""

    number: int
    slots: NDArray[np.int64] = field(init=False)
    counts: NDArray[np.int64] = field(init=False)
    samples: NDArray[np.bool_] = field(init=False)  # False in the middle of a prompt
    arrivals: list[Arrival] = field(default_factory=list)
    new_blocks: list[tuple[int, ...]] = field(default_factory=list)  # slot, index, block per group
    logprobs: int = -1  # the most alternatives that any sequence wants; -1 is no logprobs at all
    prompt_spans: list[PromptSpan] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    planned_at: float = 0.0
    seconds: float = 0.0  # as predicted

    def __len__(self) -> int:
        return len(self.slots)


class Masks(NamedTuple):
    """The tokens that some of a plan's sequences may take, as `Backend.restrict` reads them."""

    rows: NDArray[np.int32]
    allowed: NDArray[np.int32]


class Result(NamedTuple):
    token_ids: Tokens  # one for each slot of the plan; -1 if its logits were not finite
    logprobs: Logprobs | None = None
    prompt_logprobs: tuple[Logprobs, ...] = ()  # one for each span of the plan
