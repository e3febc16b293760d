"""Starts one engine for a model and its settings, and takes it through their workloads."""

import gc
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from gpu_check.card import Card
from gpu_check.engines import started
from gpu_check.figures import attempt
from gpu_check.phases import timing_the_start
from gpu_check.promise import compare_bits
from gpu_check.workloads import Workloads


class ModelCase(NamedTuple):
    """A model, the engine's settings, and what is measured with them."""

    model: str
    measure: Callable[[Workloads], None]
    settings: Mapping[str, Any] = {}


def _speeds(on: Workloads) -> None:
    on.stream()
    on.batch(1000, 128, 128)


def _bits(on: Workloads, is_promised: bool = True) -> None:
    with attempt("alone and among others"):
        compare_bits(on.card, on.engine, is_promised)


def _headline(on: Workloads, is_promised: bool = True) -> None:
    _speeds(on)
    for count in (1, 32, 256):
        on.steps(count)
    _bits(on, is_promised)
    for count in (1, 256):
        on.profile(count)


def _long_requests(on: Workloads, is_promised: bool = True) -> None:
    _speeds(on)
    on.batch(400, 1000, 1000)
    _bits(on, is_promised)
    for count in (1, 256):
        on.profile(count)


def _experts(on: Workloads) -> None:
    on.stream()
    on.batch(256, 128, 128)
    on.steps(1, 8192)
    _bits(on)
    on.profile(1)


def _hybrid(on: Workloads) -> None:
    on.stream()
    on.batch(256, 128, 128)
    on.batch(4, 8192, 1)
    _bits(on)
    on.profile(1)


_FP8: dict[str, Any] = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
_TP2, _PP2 = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
MODEL_CASES = {
    "8B": ModelCase("llama-8b", _headline),
    "8B, not invariant": ModelCase(
        "llama-8b", partial(_headline, is_promised=False), {"batch_invariant": False}
    ),
    "8B, fp8 with fp8 KV": ModelCase("llama-8b", _long_requests, _FP8),
    "8B, fp8, not invariant": ModelCase(
        "llama-8b", partial(_long_requests, is_promised=False), _FP8 | {"batch_invariant": False}
    ),
    "8B, long contexts": ModelCase("llama-8b", Workloads.long_context),
    "8B, int4": ModelCase("llama-8b", Workloads.stream, {"quantization": "int4"}),
    "Qwen3-30B-A3B": ModelCase("qwen3-30b-a3b", _experts),
    "DeepSeek-V2-Lite": ModelCase("deepseek-v2-lite", _experts),
    "Qwen3.5-9B": ModelCase("qwen3.5-9b", _hybrid),
    "gpt-oss-20b": ModelCase("gpt-oss-20b", _long_requests),
    "8B, ngram": ModelCase("llama-8b", _speeds, {"speculative_config": "ngram"}),
    "1B": ModelCase("llama-1b", Workloads.stream),
    "1B, tp2 over gloo": ModelCase(
        "llama-1b", Workloads.stream, _TP2 | {"distributed_backend": "gloo"}
    ),
    "8B, tp2 over NCCL": ModelCase("llama-8b", _speeds, _TP2),
    "8B, pp2 over NCCL": ModelCase("llama-8b", _speeds, _PP2),
}


def run(card: Card, name: str) -> None:
    model, measure, settings = MODEL_CASES[name]
    # Ranks that share a card cannot measure what is left of it, and emulated ones share the host.
    has_ranks = bool(settings.keys() & {*_TP2, *_PP2})
    if has_ranks and (card.is_emulated or settings.get("distributed_backend") == "gloo"):
        settings = {**settings, "kv_cache_memory_bytes": card.size(2**30, 2**16)}
    with ExitStack() as stack:
        with timing_the_start(lambda: card.driver.synchronize()):
            engine = stack.enter_context(started(card, model, **settings))
        if not card.only_compiles:
            gc.freeze()  # as a worker does
            measure(Workloads(card, engine))
