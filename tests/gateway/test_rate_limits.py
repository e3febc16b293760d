"""The limits of a key, on a clock that the tests move."""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress

import anyio
import pytest

from llm_gateway.service import rate_limits
from llm_gateway.service.callers import Caller, KeyLimits
from llm_gateway.service.rate_limits import RateLimited, RateLimiter
from llm_gateway.telemetry.metrics import KeyMetrics
from llm_gateway.telemetry.shared_names import SharedNames
from llm_gateway.transport.errors import retry_after
from llm_proto.errors import InvalidRequest

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Key:
    def __init__(self, **limits):
        self.now, self.caller = 1000.0, Caller("a", limits=KeyLimits(**limits))
        self.limiter = RateLimiter(KeyMetrics(), lambda: self.now)

    def running(self, prompt=1, used=lambda: 1):
        return self.limiter.holding(self.caller, prompt, used)

    def ask(self, prompt=1, output=0):
        """None if a request is served, and otherwise the limit and the Retry-After."""
        try:
            with self.running(prompt, lambda: prompt + output):
                return None
        except RateLimited as error:
            return error.reason, int(retry_after(error)["retry-after"])


async def test_a_minutes_requests_may_come_at_once_and_idle_time_adds_no_more():
    key = Key(requests_per_minute=3)
    for _ in range(2):
        assert [key.ask() for _ in range(5)] == [None] * 3 + [("requests", 20)] * 2
        key.now += 3600


@pytest.mark.parametrize(
    ("output", "refusal"), [(0, ("requests", 60)), (200, ("tokens", 110)), (5000, ("tokens", 2510))]
)
async def test_retry_after_is_the_wait_for_every_limit_and_no_more(output, refusal):
    key = Key(requests_per_minute=1, tokens_per_minute=120)
    assert (key.ask(70, output), key.ask(70)) == (None, refusal)
    key.now += refusal[1] - 1
    assert key.ask(70) == (refusal[0], 1)
    key.now += 1.001
    assert key.ask(70) is None


async def test_a_prompt_that_could_never_fit_is_told_so_and_costs_nothing():
    key = Key(requests_per_minute=1, tokens_per_minute=1000)
    with pytest.raises(InvalidRequest, match=r"1,001 tokens.* of 1,000, so waiting will not help"):
        key.ask(1001)
    assert key.ask(1000) is None


async def test_a_request_that_no_worker_took_frees_its_slot_and_its_tokens():
    key = Key(tokens_per_minute=100, max_concurrency=1)
    with suppress(OSError), key.running(100, lambda: 0):
        assert key.ask(0) == ("concurrency", 1)
        raise OSError
    assert key.ask(100) is None


async def test_output_is_charged_while_it_comes_and_only_once(monkeypatch):
    monkeypatch.setattr(rate_limits, "_CHARGE_SECONDS", 0)
    key = Key(tokens_per_minute=60)
    with key.running(10, lambda: 100):
        await anyio.sleep(0.01)
        assert key.ask(10) == ("tokens", 50)
    assert key.ask(10) == ("tokens", 50)


async def test_a_limit_that_is_changed_counts_what_is_under_way():
    key = Key()
    with key.running():
        key.caller = key.caller._replace(limits=KeyLimits(max_concurrency=1))
        assert key.ask() == ("concurrency", 1)
    assert key.ask() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_share_a_limit_exactly_and_a_killed_one_leaves_no_lock():
    async def ask(times):
        return sum(key.ask() is None for _ in range(times))

    def die_with_the_lock():
        with key.limiter._lock:
            os.kill(os.getpid(), signal.SIGKILL)

    key, process = Key(requests_per_minute=250), multiprocessing.get_context("fork").Process
    askers = [process(target=lambda: sys.exit(anyio.run(ask, 200))) for _ in range(2)]
    children = [process(target=die_with_the_lock), *askers]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert (sum(child.exitcode for child in askers), anyio.run(ask, 1)) == (250, 0)


def test_names_keep_their_numbers_when_there_is_no_room_for_more():
    names = SharedNames(2, 4)
    assert [names.number(name) for name in ("José", "b", "c", "José")] == [0, 1, None, 0]
    assert names[0] == "José"
