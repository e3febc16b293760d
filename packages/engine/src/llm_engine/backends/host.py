"""The memory and cores that this process may use, under its own and its control groups' limits."""

import ctypes
import functools
import math
import mmap
import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from llm_proto.errors import SetupError

HUGE_PAGE = 2**21
CAN_ADVISE = sys.platform == "linux"  # whether `prefault` and `discard` have any effect
_MADV_POPULATE_WRITE = 23  # since Linux 5.14
# Linux joins adjacent mappings, and refuses to fork once a reserved one is larger than all memory.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def free_host_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still allocate and use."""
    free, used = free_physical_memory(root), psutil.Process().memory_info()
    for kind, size in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):  # ulimit
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, most - getattr(used, size, 0))
    return max(free, 0)


def free_physical_memory(root: Path = Path("/")) -> int:
    """The bytes that can still become resident, of what this process has allocated."""
    free = psutil.virtual_memory().available
    for folder in _control_groups("memory", root):
        for limit, usage in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):  # v2, v1
            with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                room = _number(folder / f"memory.{limit}") - _number(folder / f"memory.{usage}")
                free = min(free, room + _reclaimable(folder))
    return max(free, 0)


def usable_cores(root: Path = Path("/")) -> int:
    """Counts physical cores: a second thread on a core has no arithmetic units of its own."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for folder in _control_groups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, v1
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def lazy_zeros(*shape: int, dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    """Allocates zeros that become resident only where they are written."""
    size = math.prod(shape) * dtype.itemsize
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    try:
        mmap.mmap(-1, size + HUGE_PAGE, flags=flags).close()  # reserved, so that it can be refused
        memory = mmap.mmap(-1, size + HUGE_PAGE, flags=flags | _MAP_NORESERVE)
    except (OSError, OverflowError):
        raise SetupError(
            f"There is too little memory for a buffer of {size / 2**30:,.1f} GiB. Lower "
            "--max-num-seqs, --max-num-batched-tokens, --max-model-len or the KV pool's size."
        ) from None
    with suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    start = -raw.data_ptr() % HUGE_PAGE if huge_pages else 0
    return raw[start : start + size].view(dtype).view(shape)


def prefault(address: int, size: int) -> None:
    """Make these bytes resident as they are, in half the time of a fault for each page."""
    start = address - address % mmap.PAGESIZE
    _advise(start, address + size, _MADV_POPULATE_WRITE)


def discard(address: int, size: int) -> None:
    """Free the pages that lie wholly within these bytes. They then read as zeros."""
    end = address + size
    _advise(address + -address % mmap.PAGESIZE, end - end % mmap.PAGESIZE, mmap.MADV_DONTNEED)


def _advise(start: int, end: int, advice: int) -> None:
    if CAN_ADVISE and start < end:  # a refusal leaves the pages as they were
        _madvise()(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


@functools.cache
def _madvise() -> Callable[..., int]:
    return ctypes.CDLL(None).madvise


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's groups and of their ancestors, whose limits bind it too."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for path in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / path


def _number(path: Path) -> int:
    return int(path.read_text())


def _reclaimable(folder: Path) -> int:
    """Returns the bytes of the page cache, which counts as used but gives way.

    Freshly downloaded weights are all there.
    """
    stat = folder / "memory.stat"
    counts = dict(line.split() for line in stat.read_text().splitlines()) if stat.exists() else {}
    names = ("inactive_file", "active_file")
    return sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in names)
