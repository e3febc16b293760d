"""Times a layer of experts, with an even router and a skewed one."""

from functools import partial

import numpy as np

from gpu_check.card import Card
from gpu_check.figures import attempt
from gpu_check.products import pack
from gpu_check.timing import copies, measure
from llm_engine.backends.contract import Backend
from llm_engine.backends.parameters import Activation, Matrix, Routing


def run(card: Card) -> None:
    for kind in ("bf16", "fp8 in blocks", "mxfp4"):
        with attempt(kind):
            _time(card, kind)


def real_experts(card: Card, backend: Backend, kind: str) -> tuple[Routing, Matrix, Matrix]:
    """Makes those of gpt-oss-20b in MXFP4, and otherwise those of Qwen3-30B-A3B."""
    config = card.config("gpt-oss-20b" if kind == "mxfp4" else "qwen3-30b-a3b")
    count, hidden = config.get("num_experts") or config["num_local_experts"], config["hidden_size"]
    inner = config.get("moe_intermediate_size") or config["intermediate_size"]
    gated = card.random(count, 2 * inner, hidden) * hidden**-0.5
    up = pack(backend, kind, gated, Activation.GATED_SILU)
    down = pack(backend, kind, card.random(count, hidden, inner) * inner**-0.5, Activation.NONE)
    return Routing(config["num_experts_per_tok"]), up, down


def _time(card: Card, kind: str) -> None:
    backend = card.backend(trusts_ptxas=True)
    routing, up, down = real_experts(card, backend, kind)
    count, chosen, hidden, inner = up.count, routing.chosen, up.inputs, down.inputs
    each, random = (up.nbytes + down.nbytes) / count, np.random.default_rng(0)
    for rows in card.size((1, 32, 256, 4096), (3,)):
        x, flops = card.random(rows, hidden), 2 * rows * chosen * 3 * hidden * inner
        for router in ("even", "skewed"):
            # Each launch has its own routing, and so other experts than the cache has.
            launches = len(copies(card, chosen * each))
            logits = random.standard_normal((launches, rows, count), np.float32)
            if router == "skewed":
                logits[:, :, 0] += 10  # every row then has this expert
            used = np.mean([len(np.unique(own.argsort()[:, -chosen:])) for own in logits])
            mix = partial(backend.experts, x, routing=routing, up=up, down=down)
            mixes = [partial(mix, backend.upload(own)) for own in logits]
            measure(card, f"{kind}, {router}, {rows:,} rows", mixes, float(used) * each, flops)
