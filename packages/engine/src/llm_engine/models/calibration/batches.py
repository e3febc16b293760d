"""The batches of calibration: sequences of one length, which advance together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_engine.backends.input_buffers import InputBuffers
from llm_engine.layers.mixer import Cache

_BLOCK_SIZE = 16


def batch_for(
    backend: Backend, caches: Sequence[Cache], sequences: int, length: int, step: int, **rest: Any
) -> Batch:
    """A batch with the first `step` tokens of each sequence, and caches for `length` of them.

    `rest` are further fields of the batch.
    """
    blocks = sequences * -(-length // _BLOCK_SIZE)
    table = torch.arange(blocks, dtype=torch.int32).view(sequences, -1)
    views = tuple(
        cache.view(cache.allocate(blocks, _BLOCK_SIZE).view(torch.uint8), table, _BLOCK_SIZE)
        for cache in caches
    )
    buffers = InputBuffers(backend, sequences * step, sequences, caches=views, **rest)
    counts = np.full(sequences, step)
    buffers.fill(np.arange(sequences), counts, counts)
    backend.synchronize()
    batch = buffers.batch
    batch.positions.copy_(torch.arange(step).repeat(sequences))
    batch.token_slots.copy_(torch.arange(sequences).repeat_interleave(step))
    return batch
