"""Starts and drives the real engine on fake CUDA tensors, compiling each kernel that it launches.

    python -m tests.cuda.dry_run CAPABILITY MODEL [SETTINGS_AS_JSON] [FLAG ...]

Nothing is computed, so real shapes cost no memory. It prints a JSON report. It needs a process of
its own, since Triton either interprets or compiles.

    --disassemble  also report which instructions the kernels use
    --shards       also compile the variants that context parallelism needs
    --formats      start no engine, and compile a product with each form of quantized weights
    --last-rank    be the last rank of the layout in the settings, with no others
    --old-ptxas    choose kernels as for a ptxas that can miscompile wgmma

With no arguments it does a run for each line of its input, and so imports torch only once.
"""

import dataclasses
import gc
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # as the first dispatch mode would, in each run
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from llm_engine import SamplingParams, startup
from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.contract import Latent
from llm_engine.backends.cuda import CudaBackend
from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.kernels.lookup import sum_parts
from llm_engine.backends.cuda.ptxas import Ptxas
from llm_engine.backends.parameters import Activation, Routing
from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.decoding.drafters import heads
from llm_engine.models.head_checkpoint import HeadCheckpoint
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.partition import ModelPartition
from llm_proto.hub.model_files import ModelFiles
from llm_proto.media import Media
from llm_proto.observability.logs import configure_logs
from llm_proto.request import Request
from llm_proto.settings import EngineSettings

# Kernels are chosen as for this one, whichever assembles them. None of them runs.
PTXAS = Ptxas("ptxas", (13, 4), "TRITON_PTXAS_PATH")
CHIPS = {
    90: (DeviceProperties("H100", (9, 0), 132, 232448, PTXAS), 80 * 2**30),
    80: (DeviceProperties("A100", (8, 0), 108, 166912, PTXAS), 40 * 2**30),
    89: (DeviceProperties("L4", (8, 9), 58, 101376, PTXAS), 22 * 2**30),
}
aten = torch.ops.aten
VIEWS = {aten.view.default, aten.view.dtype, aten.slice.Tensor, aten.select.int, aten.t.default}


class FakeDriver(TorchDispatchMode):
    """Counts what the backend asks of it. As a mode, it follows memory and sees stray copies."""

    device = torch.device("cuda", 0)

    def __init__(self, chip, total):
        super().__init__()
        self.chip, self.total = chip, total
        self.counts = Counter()
        self.kernels = {}
        self.live = self.reserved = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), options=None):
        if op in VIEWS and isinstance(base := args[0], FakeTensor):
            # For speed only: torch's own kernel, where the fake mode would go through Python.
            with in_kernel_invocation_manager(base.fake_mode):
                view = op(*args, **options or {})
            return FakeTensor(base.fake_mode, view, base.device)
        result = op(*args, **options or {})
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        if len({t.device.type for t in tensors}) > 1:
            self.counts["blocking copies"] += 1
        for storage in (t.untyped_storage() for t in tensors if t.device.type == "cuda"):
            if storage not in self._storages:
                self._storages.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live += size
        self.reserved = max(self.reserved, self.live)

    def _counter(self, name, result=None):
        return lambda: (self.counts.update([name]), result)[1]

    def activate(self):
        pass

    def synchronize(self):
        self.counts["waits"] += 1

    def memory(self):
        return self.total - self.reserved, self.total

    def trim(self):
        gc.collect()
        self.reserved = self.live

    def pinned(self, size):
        return np.zeros(size, np.uint8)

    def copy_in(self, into, pinned):
        assert into.device == self.device
        self.counts["uploads"] += 1

    def mark(self):
        return self._counter("waits")

    def copy_out(self, data):
        return self._counter("results", np.zeros(len(data), np.uint8))

    @contextmanager
    def capturing(self):
        yield lambda: mock.Mock(end=lambda: self._counter("replays"))

    def nccl(self, peers):
        def queue(*args):
            tensors = [t for t in args if isinstance(t, torch.Tensor)]
            assert all(t.device == self.device and t.is_contiguous() for t in tensors)
            self.counts["collectives"] += 1

        return SimpleNamespace(all_reduce=queue, all_gather=queue, send=queue, receive=queue)

    def launch(self, run, function, *args, grid, warmup, **options):
        assert all(t.device == self.device for t in args if isinstance(t, torch.Tensor))
        assert max(grid[1:], default=0) < 2**16
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        self.counts["launches"] += 1
        self.counts["compiles"] += kernel.hash not in self.kernels
        self.kernels[kernel.hash] = kernel


class FakeHead(HeadCheckpoint):
    """Its config.json lists the shapes of its tensors."""

    def __init__(self, files):
        shapes = files.read_json("config.json")["shapes"]
        self.name, self.elements, self._unread, self._digest = "", 0, set(), hashlib.sha256()
        self._tensors = {name: torch.empty(shape) for name, shape in shapes.items()}

    def read(self, name, shape):
        assert self.shape(name) == shape
        return self._tensors[name]

    def columns(self, token_ids, vocab_size):
        return torch.zeros(vocab_size, dtype=torch.int32)


@contextmanager
def fake_gpu(capability):
    driver, run = FakeDriver(*CHIPS[capability]), JITFunction.run
    triton.runtime.driver.set_active(
        mock.Mock(
            get_current_device=lambda: 0,
            get_current_stream=lambda device=None: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    create = startup.create_backend

    def create_backend(settings, dtype):
        is_ours = settings.backend == "auto"
        return CudaBackend(settings, dtype, driver) if is_ours else create(settings, dtype)

    with (
        mock.patch.object(JITFunction, "run", new=lambda *a, **k: driver.launch(run, *a, **k)),
        mock.patch.object(startup, "create_backend", create_backend),
        mock.patch.object(heads, "HeadCheckpoint", FakeHead),
        FakeTensorMode(),
        mock.patch.object(torch, "Generator", return_value=mock.Mock(manual_seed=lambda _: None)),
        driver,
    ):
        yield driver


def as_last_rank(layout):
    """An engine of one rank then loads that rank's share, and takes the others to agree."""
    assemble = startup.assemble

    def assemble_share(files, loader, settings, backend):
        control = mock.MagicMock(rank=layout.size - 1, store=torch.distributed.HashStore())
        control.launch_args.settings = settings
        control.unless_failed, control.exchange = lambda work: work(), lambda value: [value]
        return assemble(files, loader, settings, backend, (control, ModelPartition(loader, layout)))

    return mock.patch.object(startup, "assemble", assemble_share)


def serve(engine, driver):
    """Returns each step's sizes, with what it asked of the driver."""
    steps, random, ids = [], np.random.default_rng(0), iter(range(10**6))
    sequences, tokens = engine.executor.backend.capacity
    for count, length, options in [
        (1, 17, {"max_tokens": 14}),
        *[(5, 9, {"max_tokens": 9, "logprobs": 1})] * bool(engine.scheduler.stats.accepted_tokens),
        (3, 49, {"prompt_logprobs": 3, "logprobs": 1, "top_k": 5, "presence_penalty": 1}),
        (1, 1, {"prompt_logprobs": 0, "logprobs": 0}),
        (37, 3, {"logit_bias": {1: 1}, "logprobs": 16}),
        (2, min(tokens, engine.limits.max_model_len - 3), {}),
        (sequences, 9, {}),
    ]:
        for _ in range(count):
            prompt = random.integers(engine.limits.vocab_size, size=length, dtype=np.int32)
            params, images = SamplingParams(**{"max_tokens": 3} | options), ()
            if (encoder := engine.executor.model.images) and length >= 49:
                sides = np.array([5, 9]) * encoder.patch * encoder.merge
                images = (
                    Media.of(
                        "image", random.integers(256, size=(*sides, 3), dtype=np.uint8), 2, 45
                    ),
                )
            engine.add(Request(next(ids), prompt, params, media=images))
        while engine.busy:
            driver.counts.clear()
            engine.step()
            counts = engine.in_flight[-1][0].counts if engine.in_flight else []
            steps.append({"tokens": int(sum(counts)), "sequences": len(counts), **driver.counts})
    return steps


def attend_in_shards(backend):
    """One of three shards, at the 8B shape with a window, and then at DeepSeek's."""

    def ints(*shape):
        return backend.zeros(*shape, dtype=torch.int32)

    def rows(width):
        return backend.zeros(8, width, dtype=backend.dtype)

    def cache(shape):
        shape = dataclasses.replace(shape, shards=3, shard=1)
        return LayerCache(shape, 16, backend.allocate_kv(shape, 4, 16), ints(2, 64))

    batch = Batch(ints(2), ints(2), ints(3), ints(2), ints(8), ints(8), ints(8), ints(2))
    paged = cache(AttentionShape(32, 8, 128, 0.1, window=4096))
    if backend.kv_dtype == torch.uint8:
        paged = dataclasses.replace(paged, scales=backend.zeros(2, 8, dtype=torch.float32))
    rotary = backend.zeros(8, 128, dtype=torch.float32)
    queries = backend.rotate_and_store(rows(48 * 128), batch, paged, rotary, None)
    out, _ = backend.partial_attention(queries, batch, paged)
    backend.reweigh(out, backend.zeros(8, 3 * 32, dtype=torch.float32), 1, 3)
    sum_parts(out, torch.cat([out] * 3), 3)
    backend.partial_latent_attention(
        Latent(rows(128 * 512), rows(128 * 192)),
        Latent(rows(512), rows(64)),
        batch,
        cache(AttentionShape(128, 1, 576, 0.1, latent=512)),
        backend.zeros(8, 64, dtype=torch.float32),
    )


def multiply_in_each_form(backend):
    """At the 8B shapes and Mixtral's. Between them they take each tile, whole and in segments."""

    def rows(count, width):
        return backend.zeros(count, width, dtype=backend.dtype)

    def matrix(coding, group, *shape, has_zeros=False, is_ordered=False):
        *outer, inputs = shape
        codes, zeros = (
            backend.zeros(*outer, n, dtype=torch.int8) for n in (inputs, inputs // group)
        )
        order = backend.zeros(inputs, dtype=torch.int32) if is_ordered else None
        weight = Quantized(
            coding, codes, zeros.float(), zeros if has_zeros else None, inputs, order
        )
        activation = Activation.GATED_SILU if outer[-1] == 28672 else Activation.NONE
        return backend.pack_quantized(weight, None, activation)

    gptq = matrix(Coding.INT4, 128, 4096, 14336, has_zeros=True, is_ordered=True)
    for count in (1, 64, 4096):
        backend.linear(rows(count, 14336), gptq)
    backend.linear(rows(1, 4096), matrix(Coding.FP8, 128, 6144, 4096))
    backend.linear(rows(4096, 4096), matrix(Coding.INT8, 4096, 28672, 4096))
    up, down = matrix(Coding.INT4, 32, 8, 28672, 4096), matrix(Coding.FP8, 14336, 8, 4096, 14336)
    for count in (1, 4096):
        backend.experts(rows(count, 4096), rows(count, 8), Routing(2), up, down)


def _inspect(kernel, tool, *options):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([tool.path, *options, file.name], text=True)


def resources(kernel):
    usage = _inspect(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage")
    return {
        "name": kernel.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def describe(kernel):
    code = _inspect(kernel, triton.knobs.nvidia.nvdisasm, "-c", "--no-dataflow")
    return resources(kernel) | {
        "wide_loads": len(re.findall(r"\bLDG\S*\.128", code)),
        "async_loads": len(re.findall(r"\bLDGSTS\S*\.128", code)),
        "wgmma": "HGMMA" in code,
        "wgmma_of_registers": bool(re.search(r"HGMMA\S* R\d+, R\d+,", code)),
        "mma": "HMMA" in code,
    }


def main(capability, model, settings="{}", *flags):
    configure_logs()
    with fake_gpu(int(capability)) as driver:
        if "--old-ptxas" in flags:
            driver.chip = dataclasses.replace(driver.chip, ptxas=PTXAS._replace(version=(12, 8)))
        chosen = EngineSettings(load_format="dummy", **json.loads(settings))
        if "--formats" in flags:
            backend, steps = CudaBackend(chosen, torch.bfloat16, driver), []
            multiply_in_each_form(backend)
        else:
            with (
                as_last_rank(ParallelConfig.of(chosen)) if "--last-rank" in flags else nullcontext()
            ):
                engine = startup.start_engine(
                    ModelFiles(model), ParallelConfig().applied_to(chosen)
                )
            backend, steps = engine.executor.backend, serve(engine, driver)
        kernels, reserved, driver.kernels = driver.kernels, driver.reserved, {}
        if "--shards" in flags:
            attend_in_shards(backend)
    report = {
        "chip": dataclasses.asdict(driver.chip),
        "memory_share": reserved / driver.total,
        "steps": steps,
        "kernels": list(map(describe if "--disassemble" in flags else resources, kernels.values())),
        "shard_kernels": [resources(kernel) for kernel in driver.kernels.values()],
    }
    print(json.dumps(report), flush=True)


def fork_for_each_line():
    """A line is JSON: files for the output and the log, and the arguments. It prints the status."""
    gc.freeze()
    for line in sys.stdin:
        out, log, *arguments = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        signal.alarm(500)  # before a test's own timeout, after which it would not read the status
        for number, path in enumerate([out, log], 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
        try:
            main(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else fork_for_each_line()
