"""Sends the engine commands of `llm_proto.commands` to workers."""

from llm_gateway.fleet.fleet import Fleet
from llm_gateway.fleet.worker_pool import NO_WORKER
from llm_proto.commands import Command, ReplyT
from llm_proto.errors import Unavailable


async def broadcast(
    fleet: Fleet, command: Command[ReplyT], model: int | None = None
) -> list[ReplyT]:
    """Run a command on each worker in turn, and return their replies. The first error ends it.

    With `model`, it goes to the workers that take that model's requests. Without, it goes to all
    that are connected, even those that are draining, since they may take requests again.
    """
    connected = [link for link in fleet.links.values() if link.welcome]
    if not (links := connected if model is None else fleet.pools[model].links):
        raise Unavailable(NO_WORKER)
    return [await link.execute(command) for link in links]
