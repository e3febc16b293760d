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
    """For one of `count` that have so many `ranks` each. Those then divide its share likewise.

    It binds this thread, and so the threads and processes that it will start, to the cores.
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
    """A `place` within it binds only the threads that are started within it."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    try:
        yield
    finally:
        if cores is not None:
            os.sched_setaffinity(0, cores)


def _on_gpu(settings: EngineSettings, seat: int, seats: int) -> EngineSettings:
    first, there = int(settings.device.partition(":")[2] or 0), torch.cuda.device_count()
    if settings.distributed_backend == "gloo" and first < there < first + seats:
        # None could tell from the free memory what its own trial run has taken.
        if settings.kv_cache_memory_bytes is None and not settings.num_gpu_blocks_override:
            raise SetupError("Ranks that share a GPU need --kv-cache-memory-bytes, for each.")
        seat %= there - first
    if first + seat >= there:
        raise SetupError(
            f"Each worker and rank needs a GPU of its own: this one needs cuda:{first + seat}, and "
            f"there are {there}. Lower the parallel sizes, or serve fewer models."
        )
    return replace(settings, device=f"cuda:{first + seat}")


def share_of(cores: list[set[int]], rank: int, size: int) -> set[int]:
    """Neighbouring cores, as they share caches. With too few, workers take them in turn."""
    if len(cores) < size:
        return cores[rank % len(cores)]
    return set().union(*cores[len(cores) * rank // size : len(cores) * (rank + 1) // size])


def _physical_cores() -> list[set[int]]:
    """The logical processors of each."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(path.read_text() if path.exists() else str(cpu), set()).add(cpu)
    return list(cores.values())
