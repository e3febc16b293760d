"""Gives several models their GPUs, and divides the memory of any GPU that some must share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llm_gateway.fleet.local_config import LocalWorkerSet
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings
from llm_proto.survey import ModelSurvey

_CONTEXT_BYTES = 640 * 2**20  # what the driver takes for each process
_STEP_BYTES = 256 * 2**20  # with a tenth of the weights, for the steps beside a pool of fixed size
_LEAST_POOL_BYTES = 256 * 2**20
_SMALL_POOL_SHARE = 0.05  # of a GPU, at most


@dataclass
class _Tenant:
    """A model that runs on GPUs."""

    workers: LocalWorkerSet
    survey: ModelSurvey
    gpus: range = range(0)
    changes: dict[str, int | float] = field(default_factory=dict)  # to its engine's settings

    @property
    def engine(self) -> EngineSettings:
        return self.workers.config.engine

    @property
    def ranks(self) -> int:
        tensor = max(self.engine.tensor_parallel_size, self.engine.decode_context_parallel_size)
        return tensor * self.engine.pipeline_parallel_size

    @property
    def width(self) -> int:
        return self.ranks * len(self.workers.slots)

    @property
    def weights(self) -> int:
        """The bytes on each of its GPUs."""
        return self.survey.weight_bytes // self.ranks

    @property
    def is_pinned(self) -> bool:
        return "device" in self.workers.config.own and ":" in self.engine.device

    @property
    def wants_large_pool(self) -> bool:
        """An encoder's KV lasts for one step, and Whisper's sequences are short."""
        return not self.survey.needs_whole_prompt and self.survey.task != "transcribe"

    def fixed_pool(self, memory: int) -> int | None:
        """The bytes of its pool on a shared GPU, unless it is to fill a share of that."""
        if self.engine.kv_cache_memory_bytes is not None or self.wants_large_pool:
            return self.engine.kv_cache_memory_bytes
        return max(min(2 * self.weights, int(_SMALL_POOL_SHARE * memory)), _LEAST_POOL_BYTES)


def on_gpus(worker_sets: Sequence[LocalWorkerSet]) -> list[LocalWorkerSet]:
    """Set the device of each model that runs on GPUs, and the memory of those that share one."""
    tenants = {
        index: _Tenant(each, each.config.survey)
        for index, each in enumerate(worker_sets)
        if each.config.survey is not None and each.config.survey.gpus
    }
    if not tenants:
        return list(worker_sets)
    placed, memories = list(worker_sets), next(iter(tenants.values())).survey.gpus
    _choose_gpus([*tenants.values()], len(memories))
    for gpu, memory in enumerate(memories):
        if len(sharing := [each for each in tenants.values() if gpu in each.gpus]) > 1:
            _divide(sharing, gpu, memory)
    for index, tenant in tenants.items():
        engine = replace(tenant.engine, device=f"cuda:{tenant.gpus.start}", **tenant.changes)  # type: ignore[arg-type]
        config = replace(tenant.workers.config, engine=engine)
        placed[index] = tenant.workers._replace(config=config, shares_gpu=bool(tenant.changes))
    return placed


def _choose_gpus(tenants: list[_Tenant], count: int) -> None:
    """Take one GPU after another. With too few, keep the models with large pools apart."""

    def crowd(gpus: range) -> tuple[int, int]:
        there = [each for gpu in gpus for each in tenants if gpu in each.gpus]
        return sum(each.wants_large_pool for each in there), len(there)

    is_short = sum(each.width for each in tenants) > count - min(map(_first_gpu, tenants))
    for tenant in sorted(
        tenants, key=lambda each: (not each.is_pinned, is_short and not each.wants_large_pool)
    ):
        first = _first_gpu(tenant)
        last = first if tenant.is_pinned else max(count - tenant.width, first)
        tenant.gpus = min((range(n, n + tenant.width) for n in range(first, last + 1)), key=crowd)


def _first_gpu(tenant: _Tenant) -> int:
    index = tenant.engine.device.partition(":")[2] or "0"
    if not index.isdecimal():
        with tenant.workers.config.named_in_errors():
            raise SetupError(f"--device: {tenant.engine.device!r} is not a device, such as cuda:1.")
    return int(index)


def _divide(tenants: list[_Tenant], gpu: int, memory: int) -> None:
    """Set aside what is of a fixed size. The others get their weights, and equal parts of the rest.

    A model on several GPUs keeps the least that any of them gives it.
    """
    stated = [each for each in tenants if "gpu_memory_utilization" in each.workers.config.own]
    others = [each for each in tenants if each not in stated]
    allowed = max((each.engine.gpu_memory_utilization for each in others), default=1) * memory
    left, elastic = allowed - _CONTEXT_BYTES * (len(tenants) - 1), []
    for tenant in stated:
        tenant.changes["gpu_memory_utilization"] = tenant.engine.gpu_memory_utilization
        left -= tenant.engine.gpu_memory_utilization * memory
    for tenant in others:
        if (pool := tenant.fixed_pool(memory)) is None:
            elastic.append(tenant)
            left -= tenant.weights
        else:
            tenant.changes["kv_cache_memory_bytes"] = pool
            left -= 1.1 * tenant.weights + _STEP_BYTES + pool
    if elastic and left <= 0:
        names = ", ".join(each.workers.config.names.exact[0] for each in tenants)
        raise SetupError(
            f"There is too little memory on cuda:{gpu} for {names}: together they need over "
            f"{(allowed - left) / 2**30:,.1f} GiB, and {allowed / 2**30:,.1f} GiB may be used. "
            "Give one of them --quantization, or a --device of its own, such as cpu."
        )
    for tenant in elastic:
        share = math.floor(1e4 * (tenant.weights + left / len(elastic)) / memory) / 1e4
        before = tenant.changes.get("gpu_memory_utilization", 1)
        tenant.changes["gpu_memory_utilization"] = max(min(share, before), 1e-4)
