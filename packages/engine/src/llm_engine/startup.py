"""From a model's files and the settings to a running engine, or to one of its other ranks."""

import hashlib
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NoReturn

import msgspec
import structlog
import torch

from llm_engine.assembly import Assembly, assemble, for_task
from llm_engine.backends.contract import Backend
from llm_engine.backends.registry import create_backend
from llm_engine.engine import Engine
from llm_engine.execution.executor import Executor
from llm_engine.layers.rotary import LONG_ROPE
from llm_engine.models.base import Model
from llm_engine.models.loading import Loader
from llm_engine.models.lora import AdapterLibrary
from llm_engine.parallel.conductor import Conductor
from llm_engine.parallel.follower import Follower
from llm_engine.parallel.layout import Layout
from llm_engine.parallel.leader import Leader
from llm_engine.parallel.node import Node
from llm_engine.parallel.placement import for_new_threads, place
from llm_engine.parallel.planner import best_layout
from llm_engine.parallel.player import Player
from llm_engine.parallel.processes import Job
from llm_engine.parallel.shares import Shares
from llm_engine.parallel.team import Team
from llm_engine.scheduling.adapters import AdapterPlaces
from llm_engine.scheduling.blocks import BlockTables
from llm_engine.scheduling.images import Images
from llm_engine.scheduling.pipeline import Pipeline
from llm_engine.scheduling.policy import Unchunked, View
from llm_engine.scheduling.pool import BlockPool
from llm_engine.scheduling.resources import Resource
from llm_engine.scheduling.scheduler import Scheduler
from llm_engine.scheduling.windows import Windows
from llm_proto.model_files import ModelFiles
from llm_proto.request import Limits
from llm_proto.settings import EngineSettings

log = structlog.get_logger()

OnEnd = Callable[[str | None], object]


def start_engine(
    files: ModelFiles,
    settings: EngineSettings,
    node: Node | None = None,
    on_end: OnEnd = lambda failure: None,
) -> Engine:
    """This process becomes rank 0 of any others. `on_end` is told when they end, and why."""
    loader, node = Loader(files, settings), node or Node()
    if settings.parallel == "auto":
        settings = best_layout(loader, settings).applied_to(settings)
    layout = Layout.of(settings)
    node.ranks(layout.size)  # it may refuse
    if layout.size == 1:
        settings = for_task(settings, loader)
        own = assemble(files, loader, settings, _create_backend(files, settings))
        return _engine(loader, settings, own, own.runner, [own.digest])
    shares = Shares(loader, layout)
    team = Leader(Job(files.name, settings, node, 0), on_end)
    with team.starting(), for_new_threads():
        settings = for_task(settings, loader)
        team.join()
        own = _assemble_share(files, loader, team, shares)
        digests, sizes = zip(*team.exchange(_summary(own)), strict=True)
    conductor = Conductor(team, own.runner, shares.whole, sizes)
    own.adapters.on_read = conductor.share_adapter
    return _engine(loader, settings, own, conductor, list(digests))


def follow(job: Job, on_end: OnEnd) -> NoReturn:
    """Be one of the other ranks. `on_end` should end the process."""
    team = Follower(job, on_end)
    with team.starting():
        team.join()
        loader = Loader(files := ModelFiles(job.model, job.settings.revision), job.settings)
        own = _assemble_share(files, loader, team, Shares(loader, team.layout))
        team.exchange(_summary(own))
    Player(team, own.runner, own.adapters).play()


def _assemble_share(files: ModelFiles, loader: Loader, team: Team, shares: Shares) -> Assembly:
    seat = team.job.node.seat(team.rank, team.layout.size)
    settings = place(for_task(team.job.settings, loader), *seat)
    own = assemble(files, loader, settings, _create_backend(files, settings), (team, shares))
    log.info("rank loaded", rank=team.rank, layout=str(team.layout), weight_bytes=own.weight_bytes)
    return own


def _summary(own: Assembly) -> tuple[bytes, int]:
    return own.digest, own.runner.block_bytes


def _create_backend(files: ModelFiles, settings: EngineSettings) -> Backend:
    return create_backend(settings, _choose_dtype(settings, files.read_json("config.json")))


def _engine(
    loader: Loader,
    settings: EngineSettings,
    own: Assembly,
    executor: Executor,
    digests: list[bytes],
) -> Engine:
    """`digests` are of each rank's weights."""
    config, longest, layout, drafter = loader.config, loader.max_model_len, own.layout, own.drafter
    backend, model = own.runner.backend, own.runner.model
    # As if unquantized: smaller weights are no reason to remember fewer prompts.
    idle_bytes = _max_idle_bytes(settings, backend, own.parameters * backend.dtype.itemsize)
    pool = BlockPool(own.blocks, idle_bytes // layout.block_bytes)
    caching = settings.enable_prefix_caching
    tables = BlockTables(pool, len(layout.groups), layout.block_size, caching, layout.windows)
    limits = Limits(config.vocab_size, longest, layout.tokens_in(own.blocks), bool(loader.pooling))
    is_fp8_kv = settings.kv_cache_dtype != "auto"
    log.info(
        "model loaded",
        backend=backend.identity,
        dtype=str(backend.dtype).removeprefix("torch."),
        quantization=loader.quantization.name or "none",
        weight_bytes=own.weight_bytes,
        kv_cache_dtype="fp8" if is_fp8_kv else str(backend.kv_dtype).removeprefix("torch."),
        max_model_len=longest,
        kv_pool_tokens=limits.pool_tokens,
        drafter=drafter.name if drafter else "none",
    )
    if model.variant == LONG_ROPE and not settings.max_model_len:
        log.warning("all requests get LongRoPE's long factors; a lower --max-model-len avoids that")
    identity = [version("llm-engine"), backend.identity, str(backend.dtype), settings.block_size]
    identity += filter(None, [model.variant, drafter.digest if drafter else None])
    identity += filter(None, [loader.quantization.name, "fp8 KV" if is_fp8_kv else None])
    identity += [str(Layout.of(settings))] if len(digests) > 1 else []
    fingerprint = hashlib.sha256(msgspec.json.encode([*identity, config, *digests])).digest()
    traits = drafter.traits if drafter else None
    scheduler = Scheduler(settings, backend.capacity, limits, tables, fingerprint, drafter=traits)
    scheduler.resources += _resources(scheduler.view, model, own.adapters, settings)
    if loader.is_unchunked:
        scheduler.policy = Unchunked(scheduler.view)
    # Digests of parts would differ from those of another layout, though the weights are the same.
    digest = digests[0] if len(digests) == 1 else b""
    if digest and loader.quantization.rounding:  # it is of the weights as they were read
        digest += loader.quantization.name.encode()
    return Engine(scheduler, executor, digest, own.adapters, model.images)


def _resources(
    view: View, model: Model, adapters: AdapterLibrary, settings: EngineSettings
) -> Iterator[Resource]:
    if settings.pipeline_parallel_size > 1:
        yield Pipeline(view.table, settings.pipeline_parallel_size)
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
