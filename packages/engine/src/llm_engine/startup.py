"""From a model's files and the settings to a running engine."""

import hashlib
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
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.memory import MemoryBudget, out_of_memory
from llm_engine.execution.runner import Runner
from llm_engine.models.base import Model, ModelConfig, find_model
from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.dummy import CountingCheckpoint, DummyCheckpoint
from llm_engine.models.weights import Weights
from llm_engine.scheduling.blocks import BlockTables
from llm_engine.scheduling.pool import BlockPool
from llm_engine.scheduling.scheduler import Scheduler
from llm_proto.errors import SetupError
from llm_proto.model_files import ModelFiles
from llm_proto.request import Limits
from llm_proto.settings import EngineSettings
from llm_proto.speculation import SpeculativeConfig

log = structlog.get_logger()


def start_engine(files: ModelFiles, settings: EngineSettings) -> Engine:
    raw_config = files.read_json("config.json")
    model_type, config = find_model(raw_config)
    max_model_len = settings.max_model_len or config.context_length
    if max_model_len > config.context_length:
        raise SetupError(
            f"--max-model-len is {max_model_len:,}, but the model's context length is "
            f"{config.context_length:,}."
        )
    backend = create_backend(settings, _choose_dtype(settings, raw_config))
    memory = MemoryBudget(backend, settings)
    checkpoint: Checkpoint | DummyCheckpoint
    if settings.load_format == "dummy":
        checkpoint = DummyCheckpoint(backend.device, backend.dtype)
        parameters = _count_parameters(model_type, config)
    else:
        checkpoint = Checkpoint(files)
        parameters = checkpoint.elements
    memory.check_weights(parameters)
    try:
        model = model_type(config, Weights(checkpoint, backend), max_model_len)
        weights_digest = checkpoint.finish()
        drafter = load_drafter(
            Target(
                settings.speculative_config or SpeculativeConfig(backend.default_drafter),
                backend,
                model,
                files,
                max_model_len,
                settings.load_format == "dummy",
                lambda more: memory.check_weights(parameters + more),
            )
        )
        layout = KVLayout(backend, model.attention_shapes, settings.block_size)
        if drafter and drafter.shapes:
            layout.add_drafter(drafter.shapes, is_stored=bool(drafter.digest))
        build = partial(Runner, backend, model, drafter, layout, max_model_len)
        blocks = memory.count_blocks(layout, max_model_len, build)
        runner = build(blocks)
        if backend.device_memory:
            runner.warm_up()
        if not settings.enforce_eager:
            runner.capture()
    except torch.OutOfMemoryError as error:
        raise out_of_memory(error) from None

    idle_bytes = _max_idle_bytes(settings, backend, parameters * backend.dtype.itemsize)
    pool = BlockPool(blocks, idle_bytes // layout.block_bytes)
    tables = BlockTables(
        pool, len(layout.groups), settings.block_size, settings.enable_prefix_caching
    )
    limits = Limits(config.vocab_size, max_model_len, layout.tokens_in(blocks))
    log.info(
        "model loaded",
        backend=backend.identity,
        dtype=str(backend.dtype).removeprefix("torch."),
        max_model_len=max_model_len,
        kv_pool_tokens=limits.pool_tokens,
        drafter=drafter.name if drafter else "none",
    )
    identity = [version("llm-engine"), backend.identity, str(backend.dtype), settings.block_size]
    identity += [drafter.digest] if drafter and drafter.digest else []
    fingerprint = hashlib.sha256(msgspec.json.encode([*identity, config, weights_digest])).digest()
    traits = drafter.traits if drafter else None
    scheduler = Scheduler(settings, backend.capacity, limits, tables, fingerprint, drafter=traits)
    return Engine(scheduler, runner, weights_digest)


def _count_parameters(model_type: type[Model], config: ModelConfig) -> int:
    backend = create_backend(EngineSettings(backend="reference"), torch.float32)
    counter = CountingCheckpoint(backend.device, backend.dtype)
    model_type(config, Weights(counter, backend), 1)
    return counter.elements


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
