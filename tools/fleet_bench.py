"""Measures the pause of a handoff, the cache hits of each router, or a routing decision."""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openai
from cluster import Gateway, gateway, run_one_of, wait_for

from llm_gateway.fleet.router import Router, WorkerLoad
from llm_proto import SamplingParams
from llm_proto.hashes import block_hashes, root_hash
from llm_proto.request import Request
from llm_proto.wire import messages


def pause(model: str, folder: Path) -> None:
    """The longest gap in a stream whose worker is struck at its 32nd token."""
    rng = np.random.default_rng()
    with gateway(model, ["--data-parallel-size=2"], 2, folder / "log") as front:
        for number in (signal.SIGKILL, signal.SIGSTOP):
            gaps, recomputes = [], []
            for _ in range(5):
                gaps.append(max(_gaps(front, rng.integers(1000, size=64).tolist(), number)[1:]))
                front.wait_for_workers(2)
                recomputes.append(_gaps(front, rng.integers(1000, size=96).tolist(), None)[0])
            beyond = [gap - recompute for gap, recompute in zip(gaps, recomputes, strict=True)]
            print(
                f"{number.name}: a pause of {statistics.median(gaps):.2f} s; beyond the recompute, "
                f"{statistics.median(beyond):.2f} s, and at most {max(beyond):.2f} s"
            )


def _gaps(front: Gateway, prompt: list[int], number: int | None) -> list[float]:
    client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="-", max_retries=0)
    wait_for(lambda: not any(worker["running"] for worker in front.admin()))
    times, victim = [time.perf_counter()], None
    for _ in client.completions.create(
        model="", prompt=prompt, max_tokens=96, stream=True, extra_body={"ignore_eos": True}
    ):
        times.append(time.perf_counter())
        if number and not victim and len(times) > 32:
            victim = next((w["pid"] for w in front.admin() if w["running"]), None)
            if victim:
                os.kill(victim, number)
    if number == signal.SIGSTOP and victim:
        os.kill(victim, signal.SIGCONT)
    assert victim or not number
    return list(np.diff(times))


def hits(model: str, folder: Path) -> None:
    """The share of prompt tokens that come from the cache, in conversations of five turns."""
    workload = "--dataset-name=multi-turn --num-turns=5 --random-input-len=48 "
    workload += "--random-output-len=16 --num-prompts=120 --max-concurrency=8 --temperature=0"
    result = folder / "result.json"
    for workers, policy in ((1, "prefix"), (4, "prefix"), (4, "round-robin")):
        flags = [f"--data-parallel-size={workers}", f"--routing-policy={policy}"]
        with gateway(model, flags, workers, folder / "log") as front:
            options = f"--base-url={front.url}", f"--result-filename={result}", *workload.split()
            command = [sys.executable, "-m", "llm_gateway", "bench", *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        share = json.loads(result.read_text())["prefix_cache_hit_share"]
        print(f"{workers} workers, {policy}: {share:.1%} of prompt tokens are cached")


@dataclass
class _Scripted:
    worker_load: WorkerLoad


def decision(model: str, folder: Path) -> None:
    """For a prompt of 2,000 tokens, among 64 workers that each have 20,000 other blocks."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(49152, size=(200, 2000), dtype=np.int32)
    chains = [block_hashes(root_hash(b"model"), prompt, 16) for prompt in prompts]
    for holders in (0, 1, 64):
        workers = [_Scripted(WorkerLoad(b"model")) for _ in range(64)]
        for i, worker in enumerate(workers):
            worker.worker_load.hear(messages.Heartbeat(running=8 + i % 3))
            worker.worker_load.prefixes.update(rng.bytes(32) for _ in range(20000))
            for chain in chains if i < holders else ():
                worker.worker_load.prefixes.update(chain[: rng.integers(60, 126)])
        router, seconds = Router[_Scripted]("prefix"), []
        for prompt in prompts:
            request, start = Request(0, prompt, SamplingParams()), time.perf_counter()
            router.choose(workers, request)
            seconds.append(time.perf_counter() - start)
        print(f"{holders} have its prefix: {statistics.median(seconds) * 1e6:.0f} µs")


if __name__ == "__main__":
    run_one_of(__doc__, pause, hits, decision)
