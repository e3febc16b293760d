"""The cuda backend with no GPU: interpreted kernels, and a driver that keeps CUDA's rules.

A graph replays its launches with the addresses, scalars and grids that they had at capture. A copy
from pinned memory counts as pending until the host has waited for it.
"""

import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial

from tests.cuda.interpreter import flattened, interpreter, tensor_of, wraps  # isort: skip
import tests.cuda.recall  # isort: skip
import tests.cuda.shortcuts  # noqa: F401  # isort: skip

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from llm_engine.backends.cuda import CudaBackend
from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.ptxas import Ptxas
from llm_engine.backends.groups import TorchGroup

aten = torch.ops.aten
COMPUTING = {aten.mm, aten.addmm, aten.add, aten.clamp, aten.index, aten.gather, aten._to_copy}
_pool = weakref.WeakSet()  # the storages that were allocated during a capture


def poison(tensor):
    return tensor.fill_(
        torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max // 2
    )


class Recorder(TorchDispatchMode):
    """It knows the few torch ops that a step may use. Any other could wait for the device."""

    def __init__(self):
        super().__init__()
        self.launches = []
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        return lambda: [launch() for launch in self.launches]

    def __torch_dispatch__(self, op, types, args=(), options=None):
        result = op(*args, **options or {})
        if op in (aten.copy_.default, aten.mul_.Tensor):
            self.launches.append(partial(op, *args))
        elif op is aten.empty.memory_format:
            self.launches.append(partial(poison, result))
            _pool.add(result.untyped_storage())
        elif op.overloadpacket in COMPUTING:
            self.launches.append(lambda: result.copy_(op(*args, **options or {})))
            _pool.add(result.untyped_storage())
        else:
            assert op.is_view, f"{op} ran during a capture"
        return result


@wraps(interpreter.InterpretedFunction, "run")
def _launch(original, kernel, *args, **options):
    if isinstance(recorder := _get_current_dispatch_mode(), Recorder):
        recorder.launches.append(partial(original, kernel, *args, **options))
        return
    # The pool lends the same memory to later ops, and only a graph knows when it is whose.
    tensors = [t for t in map(tensor_of, flattened(args)) if isinstance(t, torch.Tensor)]
    assert not any(tensor.untyped_storage() in _pool for tensor in tensors)
    original(kernel, *args, **options)


class EmulatedNccl:
    """Over gloo. Its ops are recorded like kernels, but cannot connect the ranks in a capture."""

    def __init__(self, peers):
        self._gloo, self._connected = TorchGroup(peers), set()

    def all_reduce(self, x):
        self._queue(self._all_reduce, x)

    def all_gather(self, parts, own):
        assert (parts.numel(), parts.dtype) == (self._gloo.size * own.numel(), own.dtype)
        self._queue(self._all_gather, parts, own)

    def all_to_all(self, into, x):
        assert (into.shape, into.dtype, len(x) % self._gloo.size) == (x.shape, x.dtype, 0)
        self._queue(self._all_to_all, into, x)

    def send(self, x, rank):
        assert rank == self._gloo.rank + 1
        self._queue(self._gloo.send, x)

    def receive(self, into, rank):
        assert rank == self._gloo.rank - 1
        self._queue(self._gloo.receive, into)

    def abort(self):
        pass

    def _queue(self, op, *tensors):
        assert all(tensor.is_contiguous() for tensor in tensors)
        if isinstance(recorder := _get_current_dispatch_mode(), Recorder):
            assert op in self._connected, f"{op.__name__} was captured before it had run"
            recorder.launches.append(partial(op, *tensors))
        else:
            self._connected.add(op)
            op(*tensors)

    def _all_gather(self, parts, own):
        self._gloo.exchange(own, list(parts.chunk(self._gloo.size)))

    def _all_to_all(self, into, x):
        size = self._gloo.size
        self._all_gather(every := x.new_empty(size, x.numel()), x.view(1, -1))
        into.view(size, -1).copy_(every.view(size, size, -1)[:, self._gloo.rank])

    def _all_reduce(self, x):
        """As in a ring: in the tensor's own type, and each chunk beginning at another rank."""
        size = self._gloo.size
        self._all_gather(parts := x.new_empty(size, x.numel()), x.view(1, -1))
        chunks = zip(x.view(-1).tensor_split(size), parts.tensor_split(size, 1), strict=True)
        for first, (into, terms) in enumerate(chunks):
            into.copy_(sum(terms.roll(-first, 0)))


class EmulatedDriver:
    device = torch.device("cpu")
    ptxas = Ptxas("", (13, 4), "TRITON_PTXAS_PATH")  # the interpreter assembles nothing
    chip = DeviceProperties(
        "emulated GPU", (9, 0), multiprocessors=4, shared_memory=232448, ptxas=ptxas
    )

    def __init__(self):
        self._pending = deque()  # pinned bytes, and what they were when their copy was queued
        self._copies = 0

    def activate(self):
        pass

    def trim(self):
        pass

    def synchronize(self):
        self.mark()()

    def memory(self):
        return 2**24, 2**24

    def pinned(self, size):
        return np.zeros(size, np.uint8)

    def copy_in(self, into, pinned):
        into.copy_(torch.from_numpy(pinned))
        self._pending.append((pinned, pinned.copy()))
        self._copies += 1

    def mark(self):
        return partial(self._wait, self._copies)

    def _wait(self, copies):
        while len(self._pending) > self._copies - copies:
            assert np.array_equal(*self._pending.popleft()), "pinned memory changed too soon"

    def copy_out(self, data):
        arrived = self.mark()
        return lambda: (arrived(), data.numpy().copy())[1]  # as late as it could happen

    @contextmanager
    def beside(self):
        yield

    @contextmanager
    def capturing(self):
        yield Recorder

    def nccl(self, peers):
        return EmulatedNccl(peers)


class EmulatedBackend(CudaBackend):
    def __init__(self, settings, dtype):
        super().__init__(settings, dtype, EmulatedDriver())

    def empty(self, *shape, dtype):
        memory = super().empty(*shape, dtype=dtype)
        return memory if _get_current_dispatch_mode() else poison(memory)
