"""How a command's handler is declared, found and run."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal, TypeVar, cast

from llm_engine import commands
from llm_engine.execution.model_runner import ModelRunner
from llm_engine.models.lora import AdapterLibrary
from llm_engine.scheduling.scheduler import Scheduler
from llm_proto.commands import Command, Reply, ReplyT, unknown_command
from llm_proto.errors import InvalidRequest, Unavailable

CommandT = TypeVar("CommandT", bound=Command[Any])
# between_steps: on the engine's thread, before any later request. Steps may be in flight.
# drained: the same, once every sequence is preempted and every step collected.
# beside_steps: on another thread, one such command at a time, while the steps go on.
When = Literal["between_steps", "drained", "beside_steps"]
Where = Literal["rank_0", "all_ranks"]
WaitForReplies = Callable[[], Sequence[Reply]]  # raises the refusal of the first rank that has one


@dataclass(frozen=True)
class CommandContext:
    """The parts of one rank that a handler may use."""

    rank: int
    runner: ModelRunner
    adapters: AdapterLibrary
    scheduler: Scheduler | None = None  # only rank 0 has one
    start_on_other_ranks: Callable[[Command[Any]], WaitForReplies] = lambda command: tuple
    # Rank 0's handler calls this before it does what must wait until all ranks have succeeded.
    other_replies: WaitForReplies = tuple

    def execute(self, command: Command[ReplyT]) -> ReplyT:
        """Run the handler on this thread, and at the same time on the ranks that take part.

        Returns this rank's reply once all have one. Its own refusal goes before any other's.
        """
        handler = find_handler(command)
        wait = self.start_on_other_ranks(command) if handler.on == "all_ranks" else tuple
        try:
            reply = handler.run(replace(self, other_replies=wait), command)
        except (InvalidRequest, Unavailable):
            with suppress(InvalidRequest, Unavailable):
                wait()  # or the next command could overtake this one there
            raise
        wait()
        return cast(ReplyT, reply)


@dataclass(frozen=True)
class Handler:
    """The function that carries out one kind of command, and how it must be run."""

    kind: type[Command[Any]]
    run: Callable[[CommandContext, Any], Reply]
    when: When
    on: Where
    is_internal: bool


def handles(
    kind: type[CommandT], *, when: When, on: Where = "rank_0", internal: bool = False
) -> Callable[[Callable[[CommandContext, CommandT], Reply]], Handler]:
    """Declare a handler. It refuses with `InvalidRequest` or `Unavailable`; anything else that it
    raises is a failure of the engine. Only another handler may send an `internal` command."""
    return lambda run: Handler(kind, run, when, on, internal)


def find_handler(command: Command[Any]) -> Handler:
    """The command's handler. Raises `InvalidRequest` if it has none."""
    if (handler := handlers().get(type(command))) is None:
        raise unknown_command(type(command).__name__)
    return handler


@functools.cache
def handlers() -> dict[type[Command[Any]], Handler]:
    """The handlers of all modules of this package."""
    found = pkgutil.iter_modules(commands.__path__, f"{commands.__name__}.")
    values = [value for module in found for value in vars(import_module(module.name)).values()]
    return {value.kind: value for value in values if isinstance(value, Handler)}
