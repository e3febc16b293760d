"""The tests' servers really are forks, and look like the commands that they stand for."""

import os
import sys

import pytest

from tests import devices
from tests.fork_server import UNFORKED, is_fork_server
from tests.servers import PATIENCE, Gateway, Store, children_of, is_gone, wait_for

pytestmark = pytest.mark.skipif(
    not devices.FORKS or UNFORKED.keys() <= os.environ.keys(), reason="processes start afresh"
)


def test_a_fork_and_its_own_forks_are_children_that_end_with_a_status(tiny):
    with Gateway(tiny()) as gateway:
        (worker,) = children_of(process := gateway.ready().process)
        assert (process.ppid(), worker.ppid()) == (os.getpid(), process.pid)
        assert os.getsid(worker.pid) == worker.pid
        command = list(filter(None, worker.cmdline()))
        assert command[:4] == [sys.executable, "-P", "-m", "llm_engine.worker"]
        servers = list(filter(is_fork_server, process.children(recursive=True)))
        assert sorted(each.ppid() for each in servers) == sorted([process.pid, worker.pid])
        process.terminate()
        assert process.wait(PATIENCE) == 0
        wait_for(lambda: all(map(is_gone, servers)))


@pytest.mark.parametrize("env", [UNFORKED, {"OMP_NUM_THREADS": "13"}])
def test_a_process_starts_afresh_if_asked_or_if_a_fork_would_miss_a_variable(env):
    with Store(env=env) as store:
        assert store.address
        assert not store.process.children()
