"""From a model's files and the settings to a running engine."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec
import structlog
import torch

from llm_engine.backends.contract import Backend
from llm_engine.backends.registry import create_backend
from llm_engine.decoding.drafters.base import Target
from llm_engine.decoding.drafters.registry import load_drafter
from llm_engine.engine import Engine
from llm_engine.execution.embedder import Embedder
from llm_engine.execution.inputs import AdapterInput, ImageInput, Input
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.memory import MemoryBudget, out_of_memory
from llm_engine.execution.runner import Runner
from llm_engine.layers.rotary import LONG_ROPE
from llm_engine.models.base import Model
from llm_engine.models.loading import Loader
from llm_engine.models.lora import AdapterLibrary
from llm_engine.scheduling.adapters import AdapterPlaces
from llm_engine.scheduling.blocks import BlockTables
from llm_engine.scheduling.images import Images
from llm_engine.scheduling.policy import Unchunked, View
from llm_engine.scheduling.pool import BlockPool
from llm_engine.scheduling.resources import Resource
from llm_engine.scheduling.scheduler import Scheduler
from llm_engine.scheduling.windows import Windows
from llm_proto.errors import SetupError
from llm_proto.model_files import ModelFiles
from llm_proto.request import Limits
from llm_proto.settings import EngineSettings
from llm_proto.speculation import SpeculativeConfig

log = structlog.get_logger()


def start_engine(files: ModelFiles, settings: EngineSettings) -> Engine:
    loader = Loader(files, settings)
    config, pooling, longest = loader.config, loader.pooling, loader.max_model_len
    settings = _for_embedding(settings, loader) if pooling else settings
    backend = create_backend(settings, _choose_dtype(settings, files.read_json("config.json")))
    if loader.is_unchunked and backend.capacity.tokens < longest:
        backend.capacity = backend.capacity._replace(tokens=longest)
    memory = MemoryBudget(backend, settings)
    try:
        model, parameters, weights_digest, projections = loader.load(backend, memory.check_weights)
        adapters = AdapterLibrary(backend, projections, settings)
        usual = backend.default_drafter if model.is_capturable else "none"
        drafter = load_drafter(
            Target(
                settings.speculative_config or SpeculativeConfig(usual),
                backend,
                model,
                files,
                longest,
                settings.load_format == "dummy",
                lambda more: memory.check_weights(parameters + more),
            )
        )
        layout = KVLayout(backend, model.attention_shapes, settings.block_size)
        if drafter and drafter.shapes:
            layout.add_drafter(drafter.shapes, is_stored=bool(drafter.digest))
        inputs = partial(_inputs, backend, model, adapters, settings, longest)
        parts = backend, model, drafter, layout, longest + bool(pooling), inputs
        build = partial(Embedder, pooling, *parts) if pooling else partial(Runner, *parts)
        blocks = memory.count_blocks(layout, longest, build)
        runner = build(blocks)
        if backend.device_memory:
            runner.warm_up()
        if not settings.enforce_eager:
            runner.capture()
    except torch.OutOfMemoryError as error:
        raise out_of_memory(error) from None

    idle_bytes = _max_idle_bytes(settings, backend, parameters * backend.dtype.itemsize)
    pool = BlockPool(blocks, idle_bytes // layout.block_bytes)
    caching = settings.enable_prefix_caching
    tables = BlockTables(pool, len(layout.groups), settings.block_size, caching, layout.windows)
    limits = Limits(config.vocab_size, longest, layout.tokens_in(blocks), bool(pooling))
    log.info(
        "model loaded",
        backend=backend.identity,
        dtype=str(backend.dtype).removeprefix("torch."),
        max_model_len=longest,
        kv_pool_tokens=limits.pool_tokens,
        drafter=drafter.name if drafter else "none",
    )
    if model.variant == LONG_ROPE and not settings.max_model_len:
        log.warning("all requests get LongRoPE's long factors; a lower --max-model-len avoids that")
    identity = [version("llm-engine"), backend.identity, str(backend.dtype), settings.block_size]
    identity += filter(None, [model.variant, drafter.digest if drafter else None])
    fingerprint = hashlib.sha256(msgspec.json.encode([*identity, config, weights_digest])).digest()
    traits = drafter.traits if drafter else None
    scheduler = Scheduler(settings, backend.capacity, limits, tables, fingerprint, drafter=traits)
    scheduler.resources += _resources(scheduler.view, model, adapters, settings)
    if loader.is_unchunked:
        scheduler.policy = Unchunked(scheduler.view)
    return Engine(scheduler, runner, weights_digest, adapters, model.images)


def _for_embedding(settings: EngineSettings, loader: Loader) -> EngineSettings:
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
    backend: Backend, model: Model, adapters: AdapterLibrary, settings: EngineSettings, longest: int
) -> list[Input]:
    inputs: list[Input] = [AdapterInput(backend, adapters)] if adapters.slots else []
    if model.images is not None:
        size, cached = model.head.matrix.inputs, settings.encoder_cache_tokens
        inputs.append(ImageInput(backend, model.images, size, cached, longest))
    return inputs


def _resources(
    view: View, model: Model, adapters: AdapterLibrary, settings: EngineSettings
) -> Iterator[Resource]:
    if any(view.blocks.windows):
        yield Windows(view)
    if adapters.slots:
        yield AdapterPlaces(view, adapters.slots)
    if model.images is not None:
        patches = settings.max_num_encoder_patches or 2 * view.budget
        yield Images(view, patches // model.images.merge**2, settings.encoder_cache_tokens)


def _choose_dtype(settings: EngineSettings, config: dict[str, Any]) -> torch.dtype:
    name: str = settings.dtype
    if name == "auto":
        stored = config.get("dtype") or config.get("torch_dtype")
        name = "bfloat16" if stored == "bfloat16" else "float16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _max_idle_bytes(settings: EngineSettings, backend: Backend, weight_bytes: int) -> int:
    if settings.prefix_cache_memory_bytes is not None:
        return settings.prefix_cache_memory_bytes
    # Host memory is shared with other programs, while a device's is ours whether used or not.
    return 2**62 if backend.device_memory else weight_bytes
