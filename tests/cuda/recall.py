"""Interprets each distinct launch once. Engines repeat most of theirs, above all as they start.

An interpreted kernel can touch nothing but its arguments, so their bytes decide what it writes.
"""

import hashlib

import torch

from tests.cuda.interpreter import flattened, interpreter, tensor_of, wraps

MOST_BYTES = 2**28
_written = {}  # for each launch, oldest first: the tensors that it changed, by their places
_size = 0


def _bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _describe(value, storages):
    """With a tensor's place in its storage, since two arguments may overlap."""
    if (tensor := tensor_of(value)) is not value:
        return _describe(tensor, storages), tuple(value.block_shape)
    if not isinstance(value, torch.Tensor):
        return repr(value)
    storage = storages.setdefault(value.untyped_storage().data_ptr(), len(storages))
    return value.dtype, value.shape, value.stride(), storage, value.storage_offset()


@wraps(interpreter.GridExecutor, "__call__")
def _recall(original, executor, *args, **options):
    global _size
    values, storages, digest = [*flattened([*args, *options.values()])], {}, hashlib.sha1()
    tensors = [value for value in map(tensor_of, values) if isinstance(value, torch.Tensor)]
    if any(tensor.nbytes > MOST_BYTES for tensor in tensors):
        original(executor, *args, **options)
        return
    for data in (before := list(map(_bytes, tensors))):
        digest.update(data.numpy())
    described = tuple(_describe(value, storages) for value in values)
    launch = executor.fn, tuple(executor.grid), tuple(options), described, digest.digest()
    if launch in _written:
        for place, result in _written[launch].items():
            tensors[place].copy_(result)
        return
    original(executor, *args, **options)
    _written[launch] = changed = {
        place: tensor.clone()
        for place, tensor in enumerate(tensors)
        if not torch.equal(_bytes(tensor), before[place])
    }
    _size += sum(tensor.nbytes for tensor in changed.values())
    while _size > MOST_BYTES:
        _size -= sum(tensor.nbytes for tensor in _written.pop(next(iter(_written))).values())
