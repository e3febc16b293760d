"""Compares the logprobs of two layers of a model with those of the reference backend."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpu_check.card import Card
from gpu_check.engines import Reply, generate, random_prompts, started
from gpu_check.figures import report
from llm_engine.engine import Engine
from llm_proto.request import Tokens
from llm_proto.sampling import SamplingParams


class SmokeCase(NamedTuple):
    """A model, its settings, and the errors that it may have.

    Those are shares of the spread of the logprobs themselves. A wrong result has about 1.
    """

    model: str
    settings: Mapping[str, Any] = {}
    most_typical_error: float = 0.05
    most_error: float = 0.25
    longest: int = 8200  # of the prompts
    pool_scale: int = 1  # a state takes many blocks


# The reference does not round activations to e4m3, and a near tie may choose another expert.
CASES = {
    "8B": SmokeCase("llama-8b"),
    "fp8": SmokeCase("llama-8b", {"quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.2, 1),
    "experts": SmokeCase("qwen3-30b-a3b", {}, 0.1, 1),
    "latent": SmokeCase("deepseek-v2-lite", {}, 0.1, 1),
    # Another expert would replace a quarter of a layer's output, so each token takes them all.
    "gpt-oss": SmokeCase(
        "gpt-oss-20b", {"changes": {"num_local_experts": 4, "num_experts_per_tok": 4}}, pool_scale=2
    ),
    # The reference scans token by token in torch, which is slow.
    "hybrid": SmokeCase(
        "qwen3.5-9b", {"long_prefill_token_threshold": 768}, longest=1100, pool_scale=8
    ),
}


def run(card: Card, name: str = "8B", mode: str = "compared") -> None:
    """Compares with the reference. Any other mode only runs eager steps, for a memory checker."""
    case = CASES[name]
    blocks = card.size(1024, 8) * case.pool_scale
    pool: dict[str, Any] = {"layers": 2, "num_gpu_blocks_override": blocks, **case.settings}
    if mode != "compared" or card.only_compiles:
        for name, is_invariant in {"cuBLAS": False, "invariant": True}.items():
            settings: dict[str, Any] = {"enforce_eager": True, "batch_invariant": is_invariant}
            with started(card, case.model, **pool | settings) as engine:
                if not card.only_compiles:
                    report(
                        name, tokens=sum(len(r.logprobs) for r in _answer(card, case, engine)[1])
                    )
        return
    # On the same device, since random weights differ between devices.
    oracle: dict[str, Any] = {"backend": "reference", "device": str(card.driver.device)}
    with started(card, case.model, **pool, **oracle, enable_prefix_caching=False) as reference:
        for name, is_eager in {"eager": True, "in graphs": False}.items():
            with started(card, case.model, **pool, enforce_eager=is_eager) as engine:
                _compare(name, case, reference, *_answer(card, case, engine))


def _answer(card: Card, case: SmokeCase, engine: Engine) -> tuple[list[Tokens], list[Reply]]:
    """Runs short prompts that fit in one graph, and a long one that takes steps and splits."""
    short = random_prompts(engine, card.size([700, 250, 15, 2], [4, 2]), seed=0)
    long = random_prompts(engine, [card.size(case.longest, 19)], seed=1)
    params = SamplingParams(
        temperature=0, max_tokens=card.size(16, 3), logprobs=1, prompt_logprobs=0
    )
    replies = [each for p in (short, long) for each in generate(engine, p, [params] * len(p))]
    return short + long, replies


def _compare(
    name: str, case: SmokeCase, reference: Engine, prompts: list[Tokens], replies: list[Reply]
) -> None:
    """Has the reference score the very tokens that were chosen, so that ties do no harm."""
    whole = [np.append(p, r.tokens).astype(np.int32) for p, r in zip(prompts, replies, strict=True)]
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    truths = [reply.logprobs for reply in generate(reference, whole, [params] * len(whole))]
    errors = [np.subtract(r.logprobs, truth) for r, truth in zip(replies, truths, strict=True)]
    ends = [len(prompt) - 1 for prompt in prompts]
    spread = np.concatenate([truth[:end] for truth, end in zip(truths, ends, strict=True)]).std()
    phases = {
        "prefill": [error[:end] for error, end in zip(errors, ends, strict=True)],
        "decode": [error[end:] for error, end in zip(errors, ends, strict=True)],
    }
    for phase, parts in phases.items():
        shares = np.abs(np.concatenate(parts)) / spread
        typical, largest = float(np.sqrt(np.mean(shares**2))), float(shares.max())
        report(
            f"{name}, {phase}",
            ok=typical <= case.most_typical_error and largest <= case.most_error,
            logprobs=len(shares),
            spread=float(spread),
            typical_error=typical,
            largest_error=largest,
        )
    is_greedy = all(
        np.allclose(reply.logprobs[end:], np.ravel(reply.likeliest), rtol=0, atol=1e-4)
        for reply, end in zip(replies, ends, strict=True)
    )
    report(f"{name}, greedy tokens are the likeliest", ok=is_greedy)
