"""A pytest plugin: `--cpu=arm` or `--cpu=x86` runs the tests of each instruction set on that CPU.

`make test-emulated` builds the kernels that it loads. Tests that take no instruction set are left
out, but for those of this folder.
"""

import functools
import os
from pathlib import Path
from unittest import mock

from tests import devices  # noqa: F401  # isort: skip

import pytest

from llm_engine.backends.contract import Backend
from llm_engine.backends.cpu import native
from tests.emulation.arm import EVERY_FEATURE, ArmLibrary

BUILDS = Path(os.environ.get("THROUGHLINE_TEST_BUILDS", "build/emulated")).absolute()
SETS = {
    "arm": ["neon_bf16", "neon_dotprod", "portable"],
    "x86": ["avx512_vnni", "amx", "avx512", "avx2_vnni"],
}
FREE_MEMORY = 2**24  # so that a KV pool is small enough to copy


def pytest_addoption(parser):
    parser.addoption("--cpu", choices=SETS, required=True, help="the CPU to emulate")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    """Before any of those asks for the instruction sets."""
    cpu = early_config.known_args_namespace.cpu
    os.environ["THROUGHLINE_CPU_KERNELS"] = str(BUILDS / cpu)
    if cpu == "arm":
        native._load = _load_for_arm
        native.platform = mock.Mock(machine=lambda: "aarch64")
        Backend.free_memory = lambda self: FREE_MEMORY
    if missing := set(SETS[cpu]) - set(native.instruction_sets()):
        raise pytest.UsageError(f"These sets are not built, or not detected: {missing}")


@functools.cache
def _load_for_arm(isa):
    cpu = "neoverse-n1" if isa == "neon_dotprod" else EVERY_FEATURE  # that one has no bfdot
    return ArmLibrary(native._path(isa), cpu)


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if _set_of(item) or item.path.parent.name == "emulation"]


def _set_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    chosen = (params.get(name) for name in ("isa", "backends", "backends_in_each_mode"))
    return next((isa for isa in chosen if isa in SETS[item.config.option.cpu]), None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fails a test that never reaches the emulated library of its instruction set."""
    if (isa := _set_of(item)) is None:
        return (yield)
    library = native._load(isa)
    assert isinstance(library, ArmLibrary) or Path(library._name).parent.parent == BUILDS
    with mock.patch.object(library, "pool_new", wraps=library.pool_new) as pool_new:
        result = yield
    assert pool_new.called, f"the test did not use the emulated {isa}"
    return result
