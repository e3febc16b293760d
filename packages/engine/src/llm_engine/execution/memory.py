"""Decides how much memory the KV pool gets, and says what would fit when the model does not."""

import math
from collections.abc import Callable

import structlog
import torch

from llm_engine.backends.contract import Backend
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.model_runner import ModelRunner
from llm_engine.models.footprint import WeightFootprint
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings

log = structlog.get_logger()

_MIN_POOL_TOKENS = 256
_WITH_STEPS = 1.1  # times the weights: with a little for steps and KV
_DEVICE_RESERVE = 0.02  # stays free even where other programs hold much of the device
_SMALLER_STEPS = "Lower --max-num-batched-tokens or --max-num-seqs, or use --enforce-eager."


class MemoryBudget:
    """Checks that the weights fit, and sizes the KV pool. Make it before the model is loaded.

    Host memory is shared with other programs, so the pool takes half of what is free. A device's is
    ours up to `gpu_memory_utilization`, so the pool takes all that a profile run leaves of that.
    """

    def __init__(self, backend: Backend, settings: EngineSettings) -> None:
        backend.trim()
        self._backend = backend
        self._settings = settings
        self._free = self._allowed = backend.free_memory()
        if total := backend.device_memory:
            share = settings.gpu_memory_utilization * total
            self._allowed = int(min(share, self._free - _DEVICE_RESERVE * total))

    def check_weights(self, footprint: WeightFootprint) -> None:
        """Raise `SetupError`, with the remedies that would work, if the weights do not fit."""
        if footprint.size <= self._allowed:
            return
        dtype, room = self._backend.dtype, self._allowed / _WITH_STEPS
        remedies = self._more_memory(int(footprint.size * _WITH_STEPS))
        if fitting := {
            name: size for name, size in footprint.quantized_sizes().items() if size <= room
        }:
            remedies.append(f"--quantization {max(fitting, key=fitting.__getitem__)}")
        if dtype.itemsize > 2 and not footprint.quantization and footprint.size / 2 <= room:
            remedies.append("--dtype bfloat16")
        if self._backend.device_memory:
            remedies.append("more GPUs (see `engine-bench plan`)")
        most = room * footprint.parameters / max(footprint.size, 1) / 1e9
        remedies.append(f"a model of up to {most:.3g} billion parameters")
        form = footprint.quantization or str(dtype).removeprefix("torch.")
        raise SetupError(
            f"There is too little memory: the weights take {_size(footprint.size)} as {form}, "
            f"and {_size(self._allowed)} may be used. Use {', or '.join(remedies)}."
        )

    def count_blocks(
        self, layout: KVLayout, longest: int, build: Callable[[int], ModelRunner], unasked: int = 0
    ) -> int:
        """The pool's size, once the model is loaded. `build` makes a runner with so many blocks.

        `unasked` bytes have gone to a default drafter, which must not shorten the longest request.
        """
        self._backend.trim()
        settings, free = self._settings, self._backend.free_memory()
        least = 1 if settings.num_gpu_blocks_override else min(longest, _MIN_POOL_TOKENS)
        needed = layout.blocks_for(least) * layout.block_bytes
        advice = "Free some memory, or raise --kv-cache-memory-bytes."
        if settings.num_gpu_blocks_override:
            size = settings.num_gpu_blocks_override * layout.block_bytes
        elif settings.kv_cache_memory_bytes is not None:
            size = settings.kv_cache_memory_bytes
        elif self._backend.device_memory:
            size = self._left_by_profile_run(build, free)
            remedies = self._more_memory(self._allowed - size + needed)
            advice = f"{_SMALLER_STEPS} Or use {', or '.join(remedies)}."
        else:
            size = min((free + unasked) // 2, free)
        if size > free:
            raise SetupError(
                f"There is too little memory: the KV pool would take {_size(size)}, and "
                f"{_size(free)} is free after loading the model. Lower --kv-cache-memory-bytes or "
                "--num-gpu-blocks-override."
            )
        blocks = max(size, 0) // layout.block_bytes
        if size < needed:
            if layout.encoder_tokens:
                advice = f"That includes the encoder's longest input. {advice}"
            raise SetupError(
                f"There is too little memory: the KV pool would hold {layout.tokens_in(blocks)} "
                f"tokens, and needs {needed:,} bytes to hold {least}. {advice}"
            )
        return blocks

    def _left_by_profile_run(self, build: Callable[[int], ModelRunner], free: int) -> int:
        """The bytes that are left for the pool, after the largest steps and the graphs.

        Graphs name the pool's addresses, so this run's are thrown away with its one block.
        """
        backend, runner = self._backend, build(1)
        with backend.trial():
            runner.warm_up()
            after_steps = backend.free_memory()
            if not self._settings.enforce_eager:
                runner.capture()
            runner.warm_up()  # again, now beside all that the first steps and the graphs have kept
            after_graphs = backend.free_memory()
        del runner
        backend.trim()  # now, since a graph that is freed later may take cuBLAS's workspace along
        pool = self._allowed - (self._free - after_graphs)
        log.info(
            "memory budget",
            device=_size(backend.device_memory or 0),
            budget=_size(self._allowed),
            weights=_size(self._free - free),
            largest_step=_size(free - after_steps),
            graphs=_size(after_steps - after_graphs),
            kv_pool=_size(max(pool, 0)),
        )
        return pool

    def _more_memory(self, needed: int) -> list[str]:
        if not (total := self._backend.device_memory):
            return []
        if needed <= self._free - _DEVICE_RESERVE * total:
            return [f"--gpu-memory-utilization {math.ceil(needed / total * 100) / 100}"]
        return [f"a GPU with {_size(int(needed / 0.9))} free"]


def out_of_memory(error: torch.OutOfMemoryError) -> SetupError:
    cause = ". ".join(str(error).split(". ")[:2])
    return SetupError(f"There is too little memory to start ({cause}). {_SMALLER_STEPS}")


def _size(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
