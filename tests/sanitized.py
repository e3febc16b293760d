"""Gives each buffer of the cpu backend an allocation of its own, whose ends the sanitizer knows.

Otherwise weights share arenas, and the KV pool and the sequences' state are mapped pages.
"""

import math

import torch

from llm_engine.backends import host
from llm_engine.backends.cpu import backend, packing, recording

MOST_BYTES = 2**28  # a pool of the default size would fill the memory


def zeros(*shape, dtype, huge_pages=False):
    is_small = math.prod(shape) * dtype.itemsize <= MOST_BYTES
    with torch._C.DisableTorchFunction():  # a recording would take it for an op
        return (torch.zeros if is_small else host.lazy_zeros)(*shape, dtype=dtype)


def install():
    for module in (backend, packing, recording):
        assert module.lazy_zeros is host.lazy_zeros
        module.lazy_zeros = zeros
    assert packing._ARENA_BYTES
    packing._ARENA_BYTES = 0
