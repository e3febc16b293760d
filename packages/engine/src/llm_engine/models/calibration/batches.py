"""The batches of calibration: sequences of one length, which advance together."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from llm_engine.backends.buffers import Batch
from llm_engine.backends.contract import Backend
from llm_engine.backends.input_buffers import InputBuffers
from llm_engine.backends.states import GRAIN, LANES, SCAN_COLUMNS, LayerState, Scan, StateShape
from llm_engine.models.base import Model

_BLOCK_SIZE = 16


def batch_for(
    backend: Backend, model: Model, sequences: int, length: int, step: int, **rest: Any
) -> Batch:
    """A batch with the first `step` tokens of each sequence, and caches for `length` of them.

    `rest` are further fields of the batch.
    """
    blocks = sequences * -(-length // _BLOCK_SIZE)
    table = torch.arange(blocks, dtype=torch.int32).view(sequences, -1)
    views = tuple(
        cache.view(cache.allocate(blocks, _BLOCK_SIZE).view(torch.uint8), table, _BLOCK_SIZE)
        for cache in model.caches
    )
    states = tuple(_states(model.states, sequences, step))
    buffers = InputBuffers(
        backend, sequences * step, sequences, caches=views, states=states, **rest
    )
    counts = np.full(sequences, step)
    buffers.fill(np.arange(sequences), counts, counts)
    backend.synchronize()
    batch = buffers.batch
    batch.positions.copy_(torch.arange(step).repeat(sequences))
    batch.token_slots.copy_(torch.arange(sequences).repeat_interleave(step))
    return batch


def move_to(batch: Batch, position: int) -> None:
    """Put a batch of one token for each sequence at that position. At 0, states begin anew."""
    batch.positions.fill_(position)
    for state in batch.states:
        state.scans[:, Scan.SOURCE] = state.scans[:, Scan.LIVE] if position else -1


def _states(shapes: Sequence[StateShape], sequences: int, step: int) -> Iterator[LayerState]:
    """Each op's states, with one page for each sequence. Their scans start from zeros."""
    numbers = torch.arange(sequences, dtype=torch.int32)
    pages = numbers.repeat_interleave(LANES)[:, None]
    scans = torch.zeros(sequences, SCAN_COLUMNS, dtype=torch.int32)
    scans[:, Scan.LIVE], scans[:, Scan.SOURCE] = numbers * LANES, -1
    scans[:, Scan.ROW], scans[:, Scan.COUNT] = numbers * step, step
    for shape in shapes:
        page = -(-shape.size // GRAIN) * GRAIN
        yield LayerState(torch.empty(sequences, page), pages, scans, 0, 0, 0)
