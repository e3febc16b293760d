import functools
import json
import shutil

from tests import devices  # isort: skip

import pytest

from llm_engine import LLM
from tests import models
from tests.servers import Gateway, Worker

collect_ignore = [] if devices.CUDA else ["cuda"]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's small random checkpoint."""

    @functools.cache
    def folder_of(family="llama"):
        folder = tmp_path_factory.mktemp(family)
        models.save_random(family, folder)
        return folder

    return folder_of


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of a small checkpoint, with some keys of one JSON file changed."""

    def copy(file="config.json", family="llama", **changes):
        folder = shutil.copytree(tiny(family), tmp_path / "model")
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
        return folder

    return copy


@pytest.fixture(scope="session")
def smol():
    return LLM(models.SMOL)


@pytest.fixture(scope="session")
def worker():
    """A worker for the real model, with small limits that tests can reach."""
    limits = "--max-num-seqs=4", "--max-num-queued-reqs=16", "--num-gpu-blocks-override=400"
    with Worker(models.SMOL, *limits) as worker:
        yield worker


@pytest.fixture(scope="session")
def shared_gateway(worker):
    with Gateway(models.SMOL, "--worker", worker.address) as gateway:
        yield gateway.ready()


@pytest.fixture
def gateway(shared_gateway):
    """The gateway to `worker`. No test may leave a traceback in its log."""
    before = len(shared_gateway.log)
    yield shared_gateway
    assert "Traceback" not in shared_gateway.log[before:]
