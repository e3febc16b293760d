"""The private parts of torch that the engine uses are there, and it uses no others."""

import re
from functools import reduce
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import llm_engine
from llm_engine.backends.torch_internals import collectives, gloo_group, nccl_group
from llm_proto.errors import SetupError

C10D = torch._C._distributed_c10d
needs_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")


def alone():
    return gloo_group(dist.HashStore(), 0, 1, hostname="127.0.0.1")


@pytest.mark.parametrize(
    "name",
    [
        "ProcessGroupGloo._Options._devices",
        "ProcessGroupGloo._Options._timeout",
        "ProcessGroupGloo.create_device",
        "ProcessGroupGloo._allgather_base",
        "AllreduceOptions.asyncOp",
        "AllgatherOptions.asyncOp",
    ],
)
def test_torch_has(name):
    assert reduce(getattr, name.split("."), C10D)


@needs_nccl
def test_torch_has_what_an_nccl_group_needs():
    kind = dist.ProcessGroupNCCL
    assert hasattr(kind.Options(), "_timeout")
    assert hasattr(kind, "_allgather_base")
    if kind.__name__ == "ProcessGroupNCCL2":
        assert "device" in kind.__init__.__doc__
    else:
        assert hasattr(kind, "eager_connect_single_device")


@pytest.mark.parametrize("name", ["ProcessGroupNCCL", "ProcessGroupNCCL2"])
def test_an_nccl_group_connects_at_once_on_its_own_device(monkeypatch, name):
    monkeypatch.setattr(dist, "ProcessGroupNCCL", kind := mock.Mock(__name__=name), raising=False)
    group = nccl_group("store", 1, 2, device := torch.device("cuda", 5))
    connect = kind if name.endswith("2") else group.eager_connect_single_device
    assert connect.call_args.args[-1] == device


def test_a_part_that_has_moved_is_named_as_the_group_forms(monkeypatch):
    group = alone()
    monkeypatch.delattr(C10D, "AllgatherOptions")
    with pytest.raises(SetupError, match=r"torch 2\.\S+ lacks a private API.*AllgatherOptions"):
        collectives(group)
    monkeypatch.setattr(dist, "ProcessGroupGloo", type("Gloo", (), {}))
    with pytest.raises(SetupError, match=r"lacks a private API.*'_Options'"):
        alone()


def test_no_other_module_names_a_private_part_of_torch_or_triton():
    private = re.compile(
        r"\b(torch|dist|triton|tl)(\.\w+)*\._[A-Za-z]|\btriton\.(backends|runtime)"
    )
    sources = Path(llm_engine.__file__).parent.rglob("*.py")
    users = {path.name for path in sources if private.search(path.read_text())}
    assert users == {"torch_internals.py", "ptxas.py"}
