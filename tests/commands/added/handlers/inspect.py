"""The second of the two files of a new command: its handler."""

import threading

from added_commands import Inspect, InspectDrained, Inspection

from llm_engine.commands.base import handles
from llm_proto.errors import Unavailable


def inspect(context, command):
    if command.refusing_rank == context.rank:
        raise Unavailable("Not now.", "slo", 7.0)
    adapters, threads = [sorted(context.adapters.digests)], [threading.current_thread().name]
    for reply in context.other_replies():
        adapters, threads = adapters + reply.adapters, threads + reply.threads
    running = context.scheduler.stats.running if context.rank == 0 else 0
    return Inspection(adapters, threads, running)


between_steps = handles(Inspect, when="between_steps", on="all_ranks")(inspect)
drained = handles(InspectDrained, when="drained", on="all_ranks")(inspect)
