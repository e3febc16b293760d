"""Runs torch on several threads, with results that do not depend on how many."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

_TILE = 192  # rows of a product that make one task


@contextmanager
def invariant_pool(threads: int) -> Iterator[Executor]:
    """A pool whose tasks, and its caller meanwhile, run each torch op on a single thread.

    BLAS and LAPACK order their sums by the number of threads. So work is cut into tasks by its
    shapes alone, and only whole tasks run side by side.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(threads, "calibration", torch.set_num_threads, (1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


def product(pool: Executor, a: Tensor, b: Tensor, is_symmetric: bool = False) -> Tensor:
    """Returns a @ b. Of a symmetric result, only the lower triangle is sure to be filled."""
    out = torch.zeros(len(a), b.shape[1])

    def fill(start: int) -> None:
        rows = slice(start, start + _TILE)
        columns = slice(rows.stop if is_symmetric else None)
        out[rows, columns].addmm_(a[rows], b[:, columns])

    list(pool.map(fill, range(0, len(a), _TILE)[::-1]))  # the longest first
    return out
