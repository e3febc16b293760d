"""A batch for an encoder: runs of rows that each attend to all of themselves."""

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.contract import Backend

_BLOCK = 16


def spans(
    backend: Backend, shape: AttentionShape, sizes: ArrayLike, angles: Tensor | None = None
) -> Batch:
    """Makes a batch whose sequences have these sizes, with one cache that layers use in turn."""

    def ints(values: ArrayLike) -> Tensor:
        return backend.upload(np.asarray(values, np.int32))

    lengths = np.asarray(sizes)
    starts, slots = np.cumsum([0, *lengths]), np.arange(len(lengths))
    firsts = np.cumsum([0, *(-(-lengths // _BLOCK))])
    width = -(-lengths.max() // _BLOCK**2) * _BLOCK  # a multiple, so that kernels see one alignment
    table = np.minimum(firsts[:-1, None] + np.arange(width), firsts[-1] - 1)
    wider = backend.query_dtype.itemsize // backend.kv_dtype.itemsize  # 8 bits would save nothing
    blocks = backend.allocate_kv(shape, int(firsts[-1]), wider * _BLOCK)
    blocks = blocks.view(backend.query_dtype) if wider > 1 else blocks
    cache = LayerCache(shape, _BLOCK, blocks, ints(table))
    positions = ints(np.arange(starts[-1]) - starts[:-1].repeat(lengths))
    return Batch(
        sizes=ints([starts[-1], len(slots)]),
        slots=ints(slots),
        starts=ints(starts),
        ends=ints(lengths),
        token_ids=positions,  # nothing reads them
        positions=positions,
        token_slots=ints(slots.repeat(lengths)),
        last_rows=ints(starts[1:] - 1),
        caches=(cache,),
        key_counts=ints(lengths),
        angles=angles,
    )
