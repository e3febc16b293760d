"""Gives each of a machine's workers a GPU, or cores, of its own."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from llm_engine.backends.host import free_host_memory, usable_cores
from llm_engine.backends.registry import backend_name
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings


def place(settings: EngineSettings, rank: int, size: int) -> EngineSettings:
    """It binds this thread, and so those that it will start, to the cores."""
    if rank == 0 and size == 1:
        return settings
    if backend_name(settings) == "cuda":
        index = int(settings.device.partition(":")[2] or 0) + rank
        if index >= (count := torch.cuda.device_count()):
            raise SetupError(
                f"Each worker needs a GPU of its own: this one needs cuda:{index}, and there are "
                f"{count}. Lower --data-parallel-size, or serve fewer models."
            )
        return replace(settings, device=f"cuda:{index}")
    if size == 1:
        return settings
    threads = settings.threads or max(usable_cores() // size, 1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, share_of(_physical_cores(), rank % size, size))
    memory = settings.kv_cache_memory_bytes or free_host_memory() // (3 * size)
    return replace(settings, threads=threads, kv_cache_memory_bytes=memory)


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
