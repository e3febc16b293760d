"""A rank that dies or stalls ends its whole worker, by name, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from llm_engine import SamplingParams
from llm_engine.parallel.control.group import RankFailure
from tests.fork_server import UNFORKED
from tests.parallel.ranks import ranks_of, started
from tests.servers import ADMIN, PATIENCE, Gateway, Worker, is_gone, wait_for
from tests.system.fleet.streams import FAULTY, KINDS, PLUGIN, Streams
from tests.system.fleet.test_handoff import all_on_one

STREAMS = {name: KINDS[name] for name in ("greedy", "sampled", "choices")}


def assert_ends(worker, ranks, cause):
    assert worker.process.wait(PATIENCE) != 0
    wait_for(lambda: all(map(is_gone, ranks.values())))
    assert cause in worker.log


def test_the_gateway_hands_off_the_streams_of_a_rank_that_dies_or_stalls(tiny):
    shared_before = set(Path("/dev/shm").glob("throughline*"))
    with Gateway(tiny(), "-dp=2", "-tp=2", FAULTY, ADMIN, env=PLUGIN) as gateway:
        undisturbed = Streams(gateway.ready(), STREAMS).replies()
        assert undisturbed["greedy"]["usage"][1] == 200
        for number, cause in [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "has stalled")]:
            gateway.workers_when_idle(2)
            before = len(gateway.log)
            streams, victim = all_on_one(gateway, STREAMS)
            ranks = ranks_of(worker := psutil.Process(victim["pid"]))
            assert any("memfd:throughline" in each.path for each in ranks[1].memory_maps())
            ranks[1].send_signal(number)
            assert streams.replies() == undisturbed
            assert len(gateway.events("handed off", before)) == len(STREAMS)
            [failure] = gateway.events("the worker has failed", before)
            assert failure["cause"].startswith(f"Rank 1 {cause}")
            wait_for(lambda: is_gone(worker) and is_gone(ranks[1]))  # noqa: B023
    assert set(Path("/dev/shm").glob("throughline*")) == shared_before


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "has stalled")]
)
def test_a_rank_that_fails_at_start_up(tiny, number, cause):
    with Worker(tiny(), "-pp=2", "--rank-timeout=1", env=UNFORKED) as worker:
        ranks = wait_for(lambda: ranks_of(worker.process))
        ranks[1].send_signal(number)
        assert_ends(worker, ranks, f"engine-worker: Rank 1 {cause}")


def test_a_rank_says_why_it_cannot_start(edited):
    folder = edited(family="qwen2", num_hidden_layers=3, layer_types=None)
    with Worker(folder, "-pp=2", env=UNFORKED) as worker:
        ranks = wait_for(lambda: ranks_of(worker.process))
        assert_ends(worker, ranks, "Rank 1: The checkpoint has no tensor 'model.layers.2.")
        assert "Traceback" not in worker.log


def test_the_others_end_a_first_rank_that_stalls(tiny):
    with Worker(tiny(), "-tp=2", "--rank-timeout=2") as worker:
        assert worker.address
        ranks = ranks_of(worker.process)
        worker.process.suspend()
        assert_ends(worker, ranks, "Rank 0 has stalled")


def test_a_rank_that_lives_but_keeps_a_collective_waiting_is_named(tiny):
    flags = "-tp=2", FAULTY, "--step-timeout=2"
    with (
        Worker(tiny(), *flags, env=PLUGIN | {"HUNG_RANK": "1"}) as worker,
        Gateway(tiny(), "--worker", worker.address) as gateway,
    ):
        ranks = ranks_of(worker.process)
        connection = gateway.ready().send("/v1/completions", {"prompt": "Hi", "max_tokens": 99})
        assert_ends(worker, ranks, "Rank 1 holds the others up")
        connection.close()


@pytest.mark.parametrize("layout", ["tp2", "pp2"])
def test_offline_a_failure_is_an_error_and_never_a_wrong_token(tiny, layout):
    with started(tiny(), layout) as llm:
        engine, rank = llm._engine, ranks_of()[1]
        step = engine.step

        def step_then_kill():
            if engine.scheduler.stats.steps == 5 and not is_gone(rank):
                rank.kill()
            return step()

        engine.step = step_then_kill
        for _ in range(2):
            with pytest.raises(RankFailure, match="Rank 1 was killed"):
                llm.generate("Hi", SamplingParams(max_tokens=500, ignore_eos=True))


def test_a_program_ends_though_it_leaves_its_ranks_at_work(tiny):
    program = f"""
from llm_engine import LLM, SamplingParams
from tests.parallel.ranks import ranks_of
llm = LLM({str(tiny())!r}, pipeline_parallel_size=2)
llm.generate(["a", "b", "c"], SamplingParams(temperature=2, stop=list("aeiou")), use_tqdm=False)
print(ranks_of()[1].pid)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stderr) == (0, "")
    with pytest.raises(ProcessLookupError):
        os.kill(int(done.stdout.split()[-1]), 0)
