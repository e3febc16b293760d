"""The GPU that a job runs on: a real one, an emulated one, or a fake one that only compiles."""

import importlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from gpu_check import ROOT
from llm_engine.backends.contract import Backend
from llm_engine.backends.cuda import CudaBackend
from llm_engine.backends.cuda.driver import Driver
from llm_engine.backends.cuda.ptxas import SAFE_FOR_WGMMA, find_ptxas
from llm_engine.backends.registry import create_backend
from llm_proto.settings import EngineSettings

T = TypeVar("T")

DTYPE = torch.bfloat16
SCALED_MM = torch.ops.aten._scaled_mm  # torch's FP8 product, which is private API
HOPPER = (9, 0), 132  # the capability and the multiprocessors of the fake card
# What a rehearsal has in place of these keys of a config.json.
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "moe_intermediate_size": 32,
    "num_experts": 3,
    "num_local_experts": 3,
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "kv_lora_rank": 32,
    "v_head_dim": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


@dataclass(frozen=True)
class Card:
    """A job's GPU. Makes its backends and tensors, and chooses between real and tiny sizes."""

    backend_name: str
    is_emulated: bool = False
    only_compiles: bool = False  # its tensors have no values, and its kernels do not run
    create: Callable[[EngineSettings, torch.dtype], Backend] = create_backend

    @cached_property
    def driver(self) -> Driver:
        return self.backend()._driver

    def size(self, real: T, tiny: T) -> T:
        return tiny if self.is_emulated else real

    def config(self, model: str) -> dict[str, Any]:
        """Reads the config of a folder in configs/, with tiny sizes in a rehearsal."""
        real: dict[str, Any] = json.loads((ROOT / "configs" / model / "config.json").read_text())
        return self.size(real, {key: _TINY.get(key, value) for key, value in real.items()})

    def backend(self, *, trusts_ptxas: bool = False, **settings: Any) -> CudaBackend:
        """Makes a backend. With `trusts_ptxas`, it uses even kernels that ptxas may miscompile."""
        backend = self.create(EngineSettings(backend=self.backend_name, **settings), DTYPE)
        assert isinstance(backend, CudaBackend)
        if trusts_ptxas:
            chip = backend._driver.chip
            backend._driver.chip = replace(chip, ptxas=chip.ptxas._replace(version=SAFE_FOR_WGMMA))
        return backend

    def random(self, *shape: int, dtype: torch.dtype = DTYPE) -> torch.Tensor:
        """Makes a random tensor. Zeros would flatter a card: it draws less power, and is faster."""
        return torch.randn(shape, device=self.driver.device).to(dtype)


def emulated_card() -> Card:
    emulator = importlib.import_module("tests.cuda.emulator")
    emulator.COMPUTING.add(SCALED_MM)  # its graphs hold only the ops that it knows
    return Card("emulated", is_emulated=True)


@contextmanager
def fake_card() -> Iterator[Card]:
    """Yields a card that only compiles: it leaves an H100's kernels in Triton's cache."""
    capability, _ = HOPPER
    dry_run = importlib.import_module("tests.cuda.dry_run")
    with dry_run.fake_gpu(10 * capability[0] + capability[1]) as driver:
        driver.chip = replace(driver.chip, ptxas=find_ptxas(capability))
        yield Card("auto", only_compiles=True, create=partial(CudaBackend, driver=driver))
