"""Loads one rank's part of a model onto its device, and builds the runner for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from llm_engine.backends.contract import Backend
from llm_engine.decoding.drafters.base import Blueprint, Target
from llm_engine.decoding.drafters.registry import load_drafter
from llm_engine.decoding.verifier import Verifier
from llm_engine.execution.chooser import Chooser
from llm_engine.execution.embedder import Embedder
from llm_engine.execution.images import ImageInput
from llm_engine.execution.inputs import AdapterInput, Input
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.memory import MemoryBudget, out_of_memory
from llm_engine.execution.output import Output
from llm_engine.execution.runner import Runner
from llm_engine.execution.stage import Stage
from llm_engine.layers.sharding import Shard
from llm_engine.models.base import Model
from llm_engine.models.census import Need
from llm_engine.models.loading import Loader
from llm_engine.models.lora import AdapterLibrary
from llm_engine.models.pooling import Pooling
from llm_engine.parallel.shares import Shares
from llm_engine.parallel.team import Team
from llm_proto.errors import SetupError
from llm_proto.identity import Identity
from llm_proto.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from llm_proto.speculation import SpeculativeConfig


class Assembly(NamedTuple):
    runner: Runner
    adapters: AdapterLibrary
    drafter: Blueprint | None
    layout: KVLayout
    blocks: int
    parameters: int
    weight_bytes: int
    digest: bytes  # of the weights that it has read


def assemble(
    files: ModelFiles,
    loader: Loader,
    settings: EngineSettings,
    backend: Backend,
    among: tuple[Team, Shares] | None = None,
) -> Assembly:
    """Ranks do this in step with each other."""
    pooling, longest = loader.pooling, loader.max_model_len
    if loader.is_unchunked and backend.capacity.tokens < longest:
        backend.capacity = backend.capacity._replace(tokens=longest)
    team, shard, whole = None, Shard(), []
    if among is not None:
        team, shares = among
        team.agree({"config.json": Identity.of(files).config_digest.hex()[:12]})
        team.agree({"the backend": backend.identity, "the batch limits": str(backend.capacity)})
        if backend.device_memory:  # without that flag it makes a trial run, which needs them all
            is_given = settings.kv_cache_memory_bytes is not None
            team.agree({"--kv-cache-memory-bytes": "a size" if is_given else "none"})
        shard, whole = shares.connect(team, backend), shares.whole.attention_shapes
    memory = MemoryBudget(backend, settings)
    try:
        model, parameters, size, digest, projections = loader.load(
            backend, memory.check_weights, shard if team else None
        )
        elsewhere = set(range(len(whole))).difference(shard.layers or ())
        adapters = AdapterLibrary(backend, projections, settings, elsewhere)
        usual = backend.default_drafter if model.is_capturable else "none"
        drafter = load_drafter(
            Target(
                settings.speculative_config or SpeculativeConfig(usual),
                backend,
                model,
                files,
                longest,
                settings.load_format == "dummy",
                lambda more: memory.check_weights(
                    Need(
                        size + more,
                        parameters + more // backend.dtype.itemsize,
                        loader.quantization.name,
                    )
                ),
            )
        )
        block_size = settings.block_size * shard.context.size
        layout = KVLayout(backend, model.attention_shapes, block_size, whole=whole)
        if drafter and drafter.shapes:
            layout.add_drafter(drafter.shapes, is_stored=bool(drafter.digest))
        inputs = partial(_inputs, backend, model, adapters, settings, longest, shard.is_first)
        output, length = _output(pooling, shard.is_last), longest + bool(pooling)
        build = partial(Runner, backend, model, drafter, layout, length, inputs, output)
        if team is not None and settings.load_format != "dummy":
            team.agree({"the weights": Identity.of(files).weights_sample.hex()[:12]})
        blocks = memory.count_blocks(layout, longest, build)
        runner = build(blocks := min(team.exchange(blocks)) if team else blocks)
        if backend.device_memory:
            runner.warm_up()
        if not settings.enforce_eager:
            runner.capture()
    except torch.OutOfMemoryError as error:
        raise out_of_memory(error) from None
    return Assembly(runner, adapters, drafter, layout, blocks, parameters, size, digest)


def for_task(settings: EngineSettings, loader: Loader) -> EngineSettings:
    """Without what a model that embeds has no use for."""
    if not loader.pooling:
        return settings
    if settings.speculative_config and settings.speculative_config.method != "none":
        raise SetupError(
            "--speculative-config: this model gives embeddings, and generates nothing."
        )
    settings = replace(settings, speculative_config=SpeculativeConfig("none"))
    if not loader.is_unchunked:
        return settings
    if settings.scheduling_policy == "slo":
        raise SetupError(
            "--scheduling-policy slo cuts prompts up, and this model needs them whole."
        )
    return replace(settings, enable_prefix_caching=False, long_prefill_token_threshold=0)


def _inputs(
    backend: Backend,
    model: Model,
    adapters: AdapterLibrary,
    settings: EngineSettings,
    longest: int,
    is_first: bool,
) -> list[Input]:
    inputs: list[Input] = [AdapterInput(backend, adapters)] if adapters.slots else []
    if model.images is not None:
        size, cached = model.head.inputs, settings.encoder_cache_tokens
        inputs.append(ImageInput(backend, model.images, size, cached, longest, is_first))
    return inputs


def _output(pooling: Pooling | None, is_last: bool) -> Callable[[Model, Verifier], Output]:
    if not is_last:
        return Stage
    return partial(Embedder, pooling) if pooling else Chooser
