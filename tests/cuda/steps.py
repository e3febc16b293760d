"""A step of attention over a cache of random entries, and its result in plain torch."""

import dataclasses
import itertools
from typing import NamedTuple

import torch

from llm_engine.backends.buffers import Batch, LayerCache
from llm_engine.backends.registry import create_backend
from llm_proto.settings import EngineSettings
from tests.devices import CUDA, ON_GPU

BLOCK = 16


class Sequence(NamedTuple):
    tokens: int  # in the step
    length: int  # with those
    drafts: int = 0


def h100(dtype=torch.bfloat16, **settings):
    """A backend that chooses as on an H100, unless there is a real GPU."""
    backend = create_backend(EngineSettings(backend=CUDA, **settings), dtype)
    if not ON_GPU:
        backend._driver.chip = dataclasses.replace(backend.chip, multiprocessors=132)
        backend.device_memory = 80 * 2**30
    return backend


def batch_of(backend, sequences):
    """As in an engine, the drafts come after all the sequences' own tokens."""
    entries = [(slot, own.length - own.tokens, own.length) for slot, own in enumerate(sequences)]
    for slot, own in enumerate(sequences):
        entries += [(slot, own.length + i, own.length + i + 1) for i in range(own.drafts)]
    tokens = [(slot, position) for slot, *span in entries for position in range(*span)]
    starts = [0, *itertools.accumulate(end - start for _, start, end in entries)]
    owners, positions = zip(*tokens, strict=True)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=backend.device)

    slots = ints([slot for slot, *_ in entries])
    return Batch(None, slots, ints(starts), None, None, ints(positions), ints(owners), None)


class Step:
    def __init__(self, backend, shape, sequences):
        self.backend, self.shape, self.batch = backend, shape, batch_of(backend, sequences)
        counts = [-(-(own.length + own.drafts) // BLOCK) for own in sequences]
        table = torch.zeros(len(counts), max(counts), dtype=torch.int32)
        for row, blocks in zip(table, torch.randperm(sum(counts)).split(counts), strict=True):
            row[: len(blocks)] = blocks
        kept = torch.float8_e4m3fn if backend.kv_dtype == torch.uint8 else backend.kv_dtype
        entries = torch.randn(sum(counts), BLOCK * shape.width).to(kept)
        self._entries, self._table = entries.float(), table
        blocks = entries.view(backend.kv_dtype).to(backend.device)
        self.cache = LayerCache(shape, BLOCK, blocks, table.to(backend.device))
        width = shape.heads * shape.head_size
        self.queries = torch.randn(len(self.batch.positions), width).to(backend.query_dtype)

    def run(self):
        from llm_engine.backends.cuda.ops.attention import attend

        queries = self.queries.to(self.backend.device)
        return attend(self.backend, queries, self.batch, self.cache, None).cpu()

    def expected(self):
        shape, rows = self.shape, []
        places = zip(self.batch.token_slots.tolist(), self.batch.positions.tolist(), strict=True)
        for query, (slot, position) in zip(self.queries.float(), places, strict=True):
            blocks = self._entries[self._table[slot, : position // BLOCK + 1]]
            blocks = blocks.view(len(blocks), -1, shape.kv_heads, BLOCK, shape.head_size)
            first = max(position + 1 - (shape.window or position + 1), 0)
            seen = blocks.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, first : position + 1]
            scores = query.view(shape.kv_heads, -1, shape.head_size) @ seen[0].mT * shape.scale
            rows.append(scores.softmax(-1) @ seen[-1, ..., : shape.latent or None])
        return torch.stack(rows).flatten(1)

    def error(self, got):
        """The largest relative error of a token."""
        expected = self.expected()
        return float(((got.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())
