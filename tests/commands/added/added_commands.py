"""The first of the two files of a new command: what would be added to `llm_proto/commands.py`."""

from llm_proto.commands import Command, Reply


class Inspection(Reply, frozen=True):
    adapters: list[list[str]]  # each rank's
    threads: list[str]  # that each rank ran the handler on
    running: int


class Inspect(Command[Inspection], frozen=True):
    refusing_rank: int | None = None


class InspectDrained(Command[Inspection], frozen=True):
    refusing_rank: int | None = None
