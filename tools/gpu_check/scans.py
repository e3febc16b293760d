"""Times each scan op at a real model's shape."""

from functools import partial

import torch

from gpu_check.card import DTYPE, Card
from gpu_check.figures import attempt
from gpu_check.scan_steps import REAL_SCANS, SMALL_SCANS, Run, ScanOp, ScanPool
from gpu_check.timing import copies, measure
from llm_engine.backends.contract import Backend


def run(card: Card) -> None:
    backend, (long, many, few) = card.backend(), card.size((4096, 256, 32), (6, 2, 2))
    steps = {
        "decode, 1": [Run(1)],
        "decode, 256": [Run(1)] * many,
        "decode, 32 with 3 drafts, 2 replayed": [Run(1, drafts=3, replayed=2)] * few,
        "prefill, 4k": [Run(long, source=None)],
    }
    for model, make in card.size(REAL_SCANS, SMALL_SCANS).items():
        op = make(backend, partial(card.random, dtype=torch.float32))
        for step, runs in steps.items():
            with attempt(name := f"{model}, {step}"):
                _time(card, name, backend, op, runs)
        card.driver.trim()


def _time(card: Card, name: str, backend: Backend, op: ScanOp, runs: list[Run]) -> None:
    tokens, width = sum(each.tokens + each.drafts for each in runs), sum(op.widths)
    # Its inputs, and each state in and out.
    size = tokens * width * DTYPE.itemsize + 2 * len(runs) * op.state.size * torch.float32.itemsize
    pools = [ScanPool(backend, op, len(runs), runs[0].drafts, lanes=1) for _ in copies(card, size)]
    measure(card, name, [pool.step(runs, card.random(tokens, width)) for pool in pools], size)
