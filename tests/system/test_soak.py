"""The soak's checks can fail, and its clients tell a proper ending from a wrong one."""

import asyncio
import math
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(TOOLS)
    from soaking.checks import LoadSample, ProcessUsage, SoakRecord, run_checks
    from soaking.clients import STAYING, SoakClients


def usage(mib=100, files=2100):
    return {"gateway": ProcessUsage(mib, files), "worker": ProcessUsage(900, 20)}


GOOD = SoakRecord(
    wanted_streams=2000,
    capacity=10,
    offered=20,
    health=[0.001, 0.19],
    refusals=[0.002, 0.9],
    ended=Counter(streamed=5),
    # Memory may grow while it warms up.
    samples=[LoadSample(2050, usage(mib)) for mib in (50, 90, 100, 100, 101, 100, 102, 101)],
    idle=usage(50, 20),
    final=usage(100, 20),
    warnings=["dropping a client that has stopped reading"],
)


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, None),
        ({"offered": 15}, "overload"),
        ({"samples": [LoadSample(1999, usage())] * 8}, "open streams"),
        ({"samples": [LoadSample(2050, usage(files=1024))] * 8}, "open streams"),
        ({"ended": Counter(streamed=5, whole=0)}, "every kind of client"),
        ({"refusals": []}, "refusals"),
        ({"refusals": [0.002, 1.1]}, "refusals"),
        ({"bare_refusals": 1}, "refusals"),
        ({"health": [0.001] * 999 + [0.21]}, "health"),
        ({"health": [0.001, math.inf]}, "health"),
        ({"faults": Counter(cut=1)}, "endings"),
        ({"warnings": ["Traceback"]}, "log"),
        (
            {"samples": [LoadSample(2050, usage(mib=100 + 2 * i)) for i in range(8)]},
            "gateway's memory",
        ),
        (
            {"samples": [LoadSample(2050, usage(files=2100 + 40 * i)) for i in range(8)]},
            "gateway's files",
        ),
        ({"final": usage(files=50)}, "gateway's files"),
        ({"held_blocks": 1}, "KV blocks"),
    ],
)
def test_each_check_can_fail_by_itself(change, missed):
    results = run_checks(replace(GOOD, **change))
    assert [result.name for result in results if not result.is_met] == [missed] * bool(missed)


@pytest.mark.parametrize("kind", STAYING)
def test_a_client_knows_how_its_request_ended(scripted, kind):
    def request(*reply, **script):
        record, url = SoakRecord(1), f"http://{scripted(*reply, **script).address}"
        asyncio.run(SoakClients(url, 4, random.Random(0), record).request(kind))
        return record.ended[kind], record.faults.total(), len(record.refusals), record.bare_refusals

    assert request("long enough") == (1, 0, 0, 0)
    assert request("") == (0, 1, 0, 0)
    assert request("a", fails=True) == (0, 1, 0, 0)
    assert request("a", refusals=1) == (0, 0, 1, 0)
