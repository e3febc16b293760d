"""Builds a scheduler with the policy and the resources that its model and settings call for."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from llm_engine.scheduling.cache.manager import KVCacheManager
from llm_engine.scheduling.cache.windows import Windows
from llm_engine.scheduling.meter import StepMeter
from llm_engine.scheduling.plugins.base import SchedulerPlugin
from llm_engine.scheduling.plugins.encoder_cache import EncoderCacheManager
from llm_engine.scheduling.plugins.logprobs import LogprobsCollector
from llm_engine.scheduling.plugins.lora import LoRASlotManager
from llm_engine.scheduling.plugins.pipeline import PipelineMicrobatcher
from llm_engine.scheduling.policies.slo import SloPolicy
from llm_engine.scheduling.policy import FcfsPolicy, PriorityPolicy, SchedulerState, UnchunkedPolicy
from llm_engine.scheduling.scheduler import Scheduler
from llm_engine.scheduling.slots import SlotTable
from llm_engine.scheduling.spec_decode.draft_length import DrafterInfo
from llm_engine.scheduling.spec_decode.plugin import SpecDecodePlugin
from llm_engine.scheduling.waiting import WaitingQueue
from llm_proto.request import Limits
from llm_proto.settings import Capacity, EngineSettings

POLICIES: dict[str, type[FcfsPolicy]] = {
    "fcfs": FcfsPolicy,
    "priority": PriorityPolicy,
    "slo": SloPolicy,
}


class SchedulerConfig(NamedTuple):
    """What scheduling knows of the loaded model."""

    fingerprint: bytes
    limits: Limits
    capacity: Capacity
    drafter: DrafterInfo | None = None
    token_patches: int = 0  # that make one token of an image; 0 if it takes no images
    is_unchunked: bool = False


def build_scheduler(
    settings: EngineSettings,
    served: SchedulerConfig,
    blocks: KVCacheManager,
    clock: Callable[[], float] = time.monotonic,
) -> Scheduler:
    limits, (slots, budget), meter = served.limits, served.capacity, StepMeter(clock)
    table = SlotTable(slots, limits.max_model_len + limits.embeds)
    chunk = settings.long_prefill_token_threshold or budget
    is_paced, stages = settings.max_num_batched_tokens is None, settings.pipeline_parallel_size
    view = SchedulerState(
        table, WaitingQueue(), blocks, meter.cost, budget, chunk, is_paced, stages
    )
    policy = UnchunkedPolicy if served.is_unchunked else POLICIES[settings.scheduling_policy]
    plugins = list(_plugins(settings, served, view))
    return Scheduler(view, policy(view), plugins, meter, limits, served.fingerprint)


def _plugins(
    settings: EngineSettings, served: SchedulerConfig, view: SchedulerState
) -> Iterator[SchedulerPlugin]:
    """All but `Transfers`, which comes with a connector."""
    yield LogprobsCollector(view.table)
    if served.drafter is not None:
        yield SpecDecodePlugin(served.drafter, view)
    if view.stages > 1:
        yield PipelineMicrobatcher(view.table, view.stages)
    if any(view.blocks.windows):
        yield Windows(view)
    if settings.enable_lora:
        yield LoRASlotManager(view, settings.max_loras)
    if served.token_patches:
        patches = settings.max_num_encoder_patches or 2 * view.budget
        yield EncoderCacheManager(
            view, patches, served.token_patches, settings.encoder_cache_tokens
        )
