"""From a model's files and the settings to a running engine."""

import hashlib
from importlib.metadata import version
from typing import Any

import msgspec
import structlog
import torch

from llm_engine.backends.contract import Backend
from llm_engine.backends.registry import create_backend
from llm_engine.engine import Engine
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.runner import Runner
from llm_engine.models.base import find_model
from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.weights import Weights
from llm_engine.scheduling.blocks import BlockTables
from llm_engine.scheduling.pool import BlockPool
from llm_engine.scheduling.scheduler import Scheduler
from llm_proto.errors import SetupError
from llm_proto.model_files import ModelFiles
from llm_proto.request import Limits
from llm_proto.settings import EngineSettings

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
    checkpoint = Checkpoint(files)
    weight_bytes = checkpoint.elements * backend.dtype.itemsize
    if weight_bytes > (free := backend.free_memory()):
        raise SetupError(
            f"There is too little memory: the weights take {weight_bytes / 2**20:,.0f} MiB as "
            f"{backend.dtype}, and {free / 2**20:,.0f} MiB is free. Use a smaller model."
        )
    model = model_type(config, Weights(checkpoint, backend), max_model_len)
    identity = [version("llm-engine"), backend.identity, str(backend.dtype), settings.block_size]
    fingerprint = hashlib.sha256(msgspec.json.encode([*identity, config, checkpoint.finish()]))

    layout = KVLayout(backend, model.attention_shapes, settings.block_size)
    blocks = layout.count_blocks(settings, max_model_len)
    runner = Runner(backend, model, layout, blocks, settings, max_model_len)
    pool = BlockPool(blocks, _max_idle_bytes(settings, backend, weight_bytes) // layout.block_bytes)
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
    )
    scheduler = Scheduler(settings, limits, tables, fingerprint.digest())
    return Engine(scheduler, runner)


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
    return weight_bytes if backend.device.type == "cpu" else 2**62
