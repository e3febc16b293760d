"""What the driver learns of Triton's assembler, and what it forbids cuBLAS."""

import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from structlog.testing import capture_logs

from llm_engine.backends.cuda import CudaBackend
from llm_engine.backends.cuda.driver import Driver
from llm_engine.backends.cuda.ptxas import find_ptxas
from llm_engine.backends.parameters import Activation
from llm_engine.models.quantization.rounding import ONLINE_QUANTIZERS
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings

VARIABLES = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"


@pytest.fixture
def use_ptxas(tmp_path, monkeypatch):
    """Names a program that says that it is this release, in the variable that counts on sm_90."""
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    variable = find_ptxas((9, 0)).variable

    def use(release):
        path = tmp_path / f"ptxas-{release}"
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
        path.chmod(0o755)
        monkeypatch.setenv(variable, str(path))
        return path

    return use


@pytest.fixture
def driver_of(monkeypatch):
    """The real driver, with the host in place of a GPU of this capability."""

    def make(major=9, minor=0):
        found = mock.Mock(major=major, minor=minor, multi_processor_count=4)
        found.name = "GPU"
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**24, 2**24))
        monkeypatch.setattr(Driver, "pinned", lambda _, size: torch.zeros(size).byte().numpy())
        for name in ("Stream", "set_device"):
            monkeypatch.setattr(torch.cuda, name, mock.Mock())
        return Driver("cpu")

    yield make
    torch.set_float32_matmul_precision("highest")


def test_the_ptxas_is_the_one_that_triton_takes(use_ptxas):
    own = find_ptxas((9, 0))
    assert Path(own.path).is_relative_to(Path(triton.__file__).parent)
    named = use_ptxas("13.10")
    assert find_ptxas((9, 0))[:2] == (str(named), (13, 10))
    use_ptxas("13.11").unlink()
    assert find_ptxas((9, 0)) == own
    assert "ptxas-13.11', since it does not run" in own.remedy
    use_ptxas("13.12").chmod(0o644)
    with pytest.raises(SetupError, match=r"cannot run ptxas.*Permission denied"):
        find_ptxas((9, 0))


@pytest.mark.parametrize(
    "name", ["triton.backends.nvidia.compiler.get_ptxas", "triton.knobs.nvidia"]
)
def test_a_private_api_of_triton_that_has_moved_is_named(monkeypatch, name):
    monkeypatch.delattr(name)  # which fails if it is gone already
    with pytest.raises(SetupError, match=f"Triton 3.* lacks a private API.*{name.split('.')[-1]}"):
        find_ptxas((9, 0))


def pack(backend):
    weight = ONLINE_QUANTIZERS["int8"](torch.ones(64, 64), backend.device)
    return backend.pack_quantized(weight, None, Activation.NONE)


@pytest.mark.parametrize("release", ["12.8", "13.2"])
def test_on_hopper_an_old_ptxas_gets_no_quantized_weights(use_ptxas, driver_of, release):
    use_ptxas(release)
    with capture_logs() as logs:
        backend = CudaBackend(EngineSettings(), torch.bfloat16, driver := driver_of())
    remedies = f"Triton 3.9 or later, or set {driver.chip.ptxas.variable} to"
    assert [remedies in line["remedy"] for line in logs] == [True]
    assert f"ptxas {release}" in backend.identity
    with pytest.raises(SetupError, match=f"wrong results.*ptxas {release}.*{remedies}"):
        pack(backend)


@pytest.mark.parametrize(("capability", "release"), [((9, 0), "13.3"), ((8, 9), "12.8")])
def test_other_gpus_and_assemblers_do(use_ptxas, driver_of, capability, release):
    use_ptxas(release)
    driver = driver_of()
    driver.chip = dataclasses.replace(driver.chip, capability=capability)
    with capture_logs() as logs:
        assert pack(CudaBackend(EngineSettings(), torch.bfloat16, driver)).outputs == 64
    assert not logs


def test_cublas_may_not_sum_in_fewer_bits_than_fp32(driver_of):
    matmul = torch.backends.cuda.matmul
    shortcuts = [f"allow_{kind}_reduced_precision_reduction" for kind in ("bf16", "fp16")]
    for name in (shortcuts := [*shortcuts, "allow_fp16_accumulation"]):
        setattr(matmul, name, True)
    torch.set_float32_matmul_precision("high")
    assert matmul.allow_tf32
    driver_of()
    assert not any(getattr(matmul, name) for name in [*shortcuts, "allow_tf32"])
