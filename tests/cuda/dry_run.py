"""Starts and drives the real engine on fake CUDA tensors, compiling each kernel that it launches.

    python -m tests.cuda.dry_run CAPABILITY MODEL [SETTINGS_AS_JSON] [FLAG ...]

Nothing is computed, so real shapes cost no memory. It prints a JSON report. It needs a process of
its own, since Triton either interprets or compiles.

    --disassemble  also report which instructions the kernels use
    --shards       also compile the variants that context parallelism needs
    --formats      start no engine, and compile a product with each form of quantized weights
    --last-rank    be the last rank of the layout in the settings, with no others
    --old-ptxas    choose kernels as for a ptxas that can miscompile wgmma

    --cases        start no engine: MODEL is a JSON file that lists calls of `launches`, each with
                   its settings, and the report has the launches of each

With no arguments it does a run for each line of its input, and so imports torch only once.
"""

import dataclasses
import gc
import hashlib
import json
import os
import signal
import sys
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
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
from llm_engine.backends.cuda import CudaBackend
from llm_engine.backends.cuda.driver import DeviceProperties
from llm_engine.backends.cuda.ptxas import Ptxas
from llm_engine.decoding.drafters import heads
from llm_engine.models.head_checkpoint import HeadCheckpoint
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.partition import ModelPartition
from llm_proto.hub.model_files import ModelFiles
from llm_proto.media import Media
from llm_proto.observability.logs import configure_logs
from llm_proto.request import Request
from llm_proto.settings import EngineSettings
from tests.cuda import launches
from tests.cuda.machine_code import describe, resources, serializes_wgmma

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
        self.launched = []  # each kernel, with its grid and its arguments by name
        self.graphs = []  # the names of the kernels in each
        self.live = self.reserved = 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), options=None):
        if op in VIEWS and isinstance(base := args[0], FakeTensor):
            # For speed only: torch's own kernel, where the fake mode would go through Python.
            with in_kernel_invocation_manager(base.fake_mode):
                view = op(*args, **options or {})
            return FakeTensor(base.fake_mode, view, base.device)
        result = op(*args, **options or {})
        if op in (aten.mm.default, aten.addmm.default):
            self.launched.append((SimpleNamespace(name="cuBLAS"), (), {}))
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
        yield lambda: SimpleNamespace(end=partial(self._end_graph, len(self.launched)))

    def _end_graph(self, start):
        self.graphs.append([kernel.name for kernel, _, _ in self.launched[start:]])
        return self._counter("replays")

    def nccl(self, peers):
        def queue(*args):
            tensors = [t for t in args if isinstance(t, torch.Tensor)]
            assert all(t.device == self.device and t.is_contiguous() for t in tensors)
            self.counts["collectives"] += 1

        return SimpleNamespace(
            **dict.fromkeys(["all_reduce", "all_gather", "all_to_all", "send", "receive"], queue)
        )

    def launch(self, run, function, *args, grid, warmup, **options):
        tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
        assert all(tensor.device == self.device for tensor in tensors)
        assert max(grid[1:], default=0) < 2**16
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        self.counts["launches"] += 1
        self.counts["compiles"] += kernel.hash not in self.kernels
        self.kernels[kernel.hash] = kernel
        named = zip(function.arg_names, args, strict=False)
        self.launched.append((kernel, grid, {k: v for k, v in named if k in {"F", "S", "T"}}))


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


def run_cases(driver, path):
    """Returns each case's products, attention and scans, with their constants and code."""
    reports = []

    @cache
    def inspect(key):
        found = describe(kernel := driver.kernels[key])
        return found | {"serialized": found["wgmma"] and serializes_wgmma(kernel)}

    for settings, name, *arguments in json.loads(Path(path).read_text()):
        driver.launched.clear()
        backend = CudaBackend(EngineSettings(**settings), torch.bfloat16, driver)
        getattr(launches, name)(backend, *arguments)
        reports.append(
            [
                inspect(kernel.hash)
                | {"grid": grid, "stages": kernel.metadata.num_stages, "hash": kernel.hash}
                | {key: dataclasses.asdict(value) for key, value in constants.items()}
                for kernel, grid, constants in driver.launched
                if kernel.name in {"_matmul", "_grouped", "attend"}
                or name in ("sparse", "scan", "gate")
            ]
        )
    return reports


def main(capability, model, settings="{}", *flags):
    configure_logs()
    with fake_gpu(int(capability)) as driver:
        if "--old-ptxas" in flags:
            driver.chip = dataclasses.replace(driver.chip, ptxas=PTXAS._replace(version=(12, 8)))
        if "--cases" in flags:
            print(json.dumps(run_cases(driver, model)), flush=True)
            return
        chosen = EngineSettings(load_format="dummy", **json.loads(settings))
        if "--formats" in flags:
            backend, steps = CudaBackend(chosen, torch.bfloat16, driver), []
            launches.multiply_in_each_form(backend)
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
            launches.attend_in_shards(backend)
    report = {
        "chip": dataclasses.asdict(driver.chip),
        "memory_share": reserved / driver.total,
        "steps": steps,
        "graphs": driver.graphs,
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
