"""The worker's side of its messages, with no engine."""

import dataclasses
from concurrent.futures import Future
from types import SimpleNamespace

import anyio

from llm_engine.scheduling.stats import SchedulerStats
from llm_engine.worker.gateway_session import MAX_COMMANDS, GatewaySession
from llm_proto.commands import PrefixCacheReset, ResetPrefixCache, encode_command
from llm_proto.wire import messages


def test_a_heartbeat_has_the_schedulers_stats_under_their_names():
    stats = {field.name for field in dataclasses.fields(SchedulerStats)}
    others = {"store_failures", "step_seconds", "row_seconds", "token_seconds"}
    assert set(messages.Heartbeat.DESCRIPTOR.fields_by_name) == stats | others


def test_a_gateway_may_have_only_so_many_commands_under_way():
    started, payload = [], encode_command(ResetPrefixCache())

    def execute(_):
        started.append(Future())
        return started[-1]

    async def run():
        outbox, sent = anyio.create_memory_object_stream(9)
        session = GatewaySession(0, b"", SimpleNamespace(execute=execute), None, outbox, None, None)
        with outbox, sent:
            async with anyio.create_task_group() as tasks:
                for number in range(MAX_COMMANDS + 1):
                    session.execute(messages.Command(request_id=number, payload=payload), tasks)
                refused = (await sent.receive()).command_reply
                assert (refused.request_id, refused.rejection.code) == (MAX_COMMANDS, "queue_full")
                assert len(started) == MAX_COMMANDS
                started[7].set_result(PrefixCacheReset())
                assert (await sent.receive()).command_reply.request_id == 7
                session.execute(messages.Command(request_id=9999, payload=payload), tasks)
                assert len(started) == MAX_COMMANDS + 1
                tasks.cancel_scope.cancel()

    anyio.run(run)
