"""Measures the host's share of a decode step: schedule, prepare, update and encode.

The engine is the real one, but its forward pass and its sampler are replaced with nothing.
"""

import statistics
import time
from unittest import mock

import numpy as np
import torch
from harness.cli import Args, Script

from llm_engine.backends.cpu import CpuBackend
from llm_engine.startup import start_engine
from llm_proto import SamplingParams, wire
from llm_proto.hub.model_files import ModelFiles
from llm_proto.request import Request
from llm_proto.settings import EngineSettings


def main(args: Args) -> None:
    tokens = torch.ones(args.requests, dtype=torch.int32)
    with (
        mock.patch.object(CpuBackend, "capture", return_value=lambda *_: (tokens, tokens)),
        mock.patch.object(CpuBackend, "sample", lambda _, logits, *rest: logits),
        mock.patch.object(CpuBackend, "commit", return_value=torch.zeros(args.requests, 3).int()),
    ):
        times = sorted(_time_steps(args.model, args.requests, args.steps))
    print(
        f"{len(times)} steps of {args.requests} requests: mean {statistics.mean(times):.3f} ms, "
        f"median {statistics.median(times):.3f} ms, p99 {times[len(times) * 99 // 100]:.3f} ms"
    )


def _time_steps(model: str, requests: int, steps: int) -> list[float]:
    settings = EngineSettings(backend="cpu", max_num_seqs=requests, max_num_batched_tokens=2**16)
    engine, random = start_engine(ModelFiles(model), settings), np.random.default_rng(0)
    params = SamplingParams(max_tokens=steps + 2, ignore_eos=True)
    for i in range(requests):
        prompt = random.integers(engine.limits.vocab_size, size=random.integers(64, 192))
        engine.add(Request(i, prompt.astype(np.int32), params))
    engine.step()  # the prompts
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        step = engine.step()
        if step is None or len(step) != requests:
            raise SystemExit("The KV pool cannot hold so many requests at once.")
        wire.messages.WorkerMessage(step=wire.encode_step(step)).SerializeToString()
        times.append((time.perf_counter() - start) * 1000)
    return times


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_model()
    script.add_count("--requests", 256)
    script.add_count("--steps", 512)
    script.run(main)
