"""Measures the pause of a handoff, the cache hits of each router, or a routing decision."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness.cli import Args, Script
from harness.client import Stream
from harness.servers import Gateway, serving, wait_for

from llm_gateway.fleet.router import Router, WorkerLoad
from llm_proto import SamplingParams
from llm_proto.hashes import block_hashes, root_hash
from llm_proto.request import Request
from llm_proto.wire import messages


def pause(args: Args) -> None:
    """Measures the longest gap in a stream whose worker is killed or frozen at its 32nd token."""
    rng = np.random.default_rng()
    with serving(args.model, "--data-parallel-size=2", workers=2) as gateway:
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            gaps, recomputes = [], []
            for _ in range(args.rounds):
                gaps.append(max(_stream(gateway, rng.integers(1000, size=64).tolist(), fault).gaps))
                gateway.wait_for_workers(2)
                recomputes.append(_stream(gateway, rng.integers(1000, size=96).tolist()).ttft)
            beyond = [gap - recompute for gap, recompute in zip(gaps, recomputes, strict=True)]
            print(
                f"{fault.name}: a pause of {statistics.median(gaps):.2f} s; beyond the recompute, "
                f"{statistics.median(beyond):.2f} s, and at most {max(beyond):.2f} s"
            )


def _stream(gateway: Gateway, prompt: list[int], fault: signal.Signals | None = None) -> Stream:
    """Reads a stream to its end on idle workers. Its worker gets the signal on the way."""
    wait_for(lambda: not any(worker["running"] for worker in gateway.admin()))
    body, victim = {"prompt": prompt, "max_tokens": 96, "ignore_eos": True}, None
    for count in (stream := Stream(f"{gateway.url}/v1/completions", body)):
        if fault and not victim and count >= 32:
            victim = next((w["pid"] for w in gateway.admin() if w["running"]), None)
            if victim:
                os.kill(victim, fault)
    if fault == signal.SIGSTOP and victim:
        os.kill(victim, signal.SIGCONT)
    assert victim or not fault
    return stream


def hits(args: Args) -> None:
    """Measures the share of prompt tokens that are cached, in conversations of five turns."""
    workload = (
        "--dataset-name=multi-turn --num-turns=5 --random-input-len=48 --random-output-len=16 "
        f"--num-prompts={args.num_prompts} --max-concurrency=8 --temperature=0"
    )
    for workers, policy in ((1, "prefix"), (args.workers, "prefix"), (args.workers, "round-robin")):
        flags = f"--data-parallel-size={workers}", f"--routing-policy={policy}"
        with (
            tempfile.TemporaryDirectory() as folder,
            serving(args.model, *flags, workers=workers) as gateway,
        ):
            result = Path(folder, "result.json")
            options = f"--base-url={gateway.url}", f"--result-filename={result}", *workload.split()
            command = [sys.executable, "-m", "llm_gateway", "bench", *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            share = json.loads(result.read_text())["prefix_cache_hit_share"]
        print(f"{workers} workers, {policy}: {share:.1%} of prompt tokens are cached")


@dataclass
class _ScriptedWorker:
    worker_load: WorkerLoad


def decision(args: Args) -> None:
    """Times the routing of a prompt of 2,000 tokens among 64 workers."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(49152, size=(200, 2000), dtype=np.int32)
    chains = [block_hashes(root_hash(b"model"), prompt, 16) for prompt in prompts]
    for holders in (0, 1, 64):
        workers = [_ScriptedWorker(WorkerLoad(b"model")) for _ in range(64)]
        for i, worker in enumerate(workers):
            worker.worker_load.on_heartbeat(messages.Heartbeat(running=8 + i % 3))
            worker.worker_load.prefixes.update(rng.bytes(32) for _ in range(args.cached_blocks))
            for chain in chains if i < holders else ():
                worker.worker_load.prefixes.update(chain[: rng.integers(60, 126)])
        router, seconds = Router[_ScriptedWorker]("prefix"), []
        for prompt in prompts:
            request, start = Request(0, prompt, SamplingParams()), time.perf_counter()
            router.choose(workers, request)
            seconds.append(time.perf_counter() - start)
        print(f"{holders} have its prefix: {statistics.median(seconds) * 1e6:.0f} µs")


if __name__ == "__main__":
    script = Script(__doc__)
    chosen = script.add_measures(pause, hits, decision)
    script.add_model()
    script.add_count("--rounds", 5, "Of each fault, in pause.")
    script.add_count("--workers", 4, "In hits.")
    script.add_count("--num-prompts", 120, "In hits.")
    script.add_count("--cached-blocks", 20000, "Of other prompts on each worker, in decision.")
    script.run(chosen)
