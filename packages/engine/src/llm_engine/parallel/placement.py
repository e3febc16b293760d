"""Gives each of a machine's replicas, and each of their ranks, a GPU or cores of its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from llm_engine.backends.host import free_host_memory, usable_cores
from llm_engine.backends.registry import backend_name
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings


def place(settings: EngineSettings, index: int, count: int, ranks: int = 1) -> EngineSettings:
    """Give replica or rank `index` of `count` its device, threads and memory.

    A replica's `ranks` then divide its share likewise. It binds this thread, and so the threads and
    processes that it will start, to the cores.
    """
    if index == 0 and count == 1:
        return settings
    if backend_name(settings) == "cuda":
        return _on_gpu(settings, index * ranks, count * ranks)
    if count == 1:
        return settings
    threads = settings.threads or max(usable_cores() // (count * ranks), 1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, share_of(_physical_cores(), index % count, count))
    memory = settings.kv_cache_memory_bytes or free_host_memory() // (3 * count * ranks)
    return replace(settings, threads=threads, kv_cache_memory_bytes=memory)


@contextmanager
def for_new_threads() -> Iterator[None]:
    """Restore this thread's cores at the end, so that `place` binds only new threads."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    try:
        yield
    finally:
        if cores is not None:
            os.sched_setaffinity(0, cores)


def _on_gpu(settings: EngineSettings, index: int, count: int) -> EngineSettings:
    first, devices = int(settings.device.partition(":")[2] or 0), torch.cuda.device_count()
    if settings.distributed_backend == "gloo" and first < devices < first + count:
        # None could tell from the free memory what its profile run has taken.
        if settings.kv_cache_memory_bytes is None and not settings.num_gpu_blocks_override:
            raise SetupError("Ranks that share a GPU need --kv-cache-memory-bytes, for each.")
        index %= devices - first
    if first + index >= devices:
        raise SetupError(
            f"Each worker and rank needs a GPU of its own: this one needs cuda:{first + index}, "
            f"and there are {devices}. Lower the parallel sizes, or serve fewer models."
        )
    return replace(settings, device=f"cuda:{first + index}")


def share_of(cores: list[set[int]], rank: int, size: int) -> set[int]:
    """A rank's cores: neighbours, as they share caches. With too few, ranks take turns."""
    if len(cores) < size:
        return cores[rank % len(cores)]
    return set().union(*cores[len(cores) * rank // size : len(cores) * (rank + 1) // size])


def _physical_cores() -> list[set[int]]:
    """The logical processors of each physical core that this process may use."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(path.read_text() if path.exists() else str(cpu), set()).add(cpu)
    return list(cores.values())
