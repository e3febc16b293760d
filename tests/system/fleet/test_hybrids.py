"""A recurrent state between real workers: through the KV store, the router and a handoff."""

import os
import signal

import pytest

from tests.servers import ADMIN, Gateway, wait_for
from tests.system.fleet.streams import FAULTY, Streams
from tests.system.fleet.test_split import LOADED, PATIENT, SLOW, SPLIT, SPLITS, cached, new

# Of 600 tokens: the end of the last full block but one. Once there is a reply, it may be the last.
RESUMED = 576


@pytest.mark.parametrize(("family", "ranks"), [("qwen3.5", "-pp=2"), ("mamba2", "-pp=1")])
def test_a_state_moves_between_workers_and_keeps_its_bits(tiny, family, ranks):
    bodies = {kind: new(kind) for kind in ("sampled", "choices")}
    long = {"long": new() | {"max_tokens": 400}}
    with Gateway(tiny(family), ranks, "--no-enable-prefix-caching") as plain:
        expected = [Streams(plain.ready(), each).replies() for each in (bodies, long)]
    with Gateway(tiny(family), ranks, *SPLIT, FAULTY, PATIENT, ADMIN, env=SLOW) as gateway:
        gateway.ready().workers_when_idle(2)
        assert Streams(gateway, bodies).replies() == expected[0]
        wait_for(lambda: gateway.metrics()[LOADED, "1"] >= 2 * RESUMED)
        # The gateway knows of the checkpoint, and so asks for no second prefill.
        assert cached(gateway, bodies["sampled"]) >= RESUMED
        assert gateway.metrics()[SPLITS] == 2

        streams = Streams(gateway, long).under_way()
        wait_for(lambda: gateway.metrics()[LOADED, "1"] >= 3 * RESUMED)
        os.kill(gateway.admin()[1]["pid"], signal.SIGKILL)
        assert streams.replies() == expected[1]
        assert gateway.metrics()["throughline_handoffs_total"] == 1
        assert gateway.metrics()["throughline_kv_failures_total"] == 0
