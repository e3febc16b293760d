import pytest

from tests.servers import ADMIN, Gateway
from tests.system.fleet.streams import FAULTY, KINDS, PLUGIN, Streams, warm_up


@pytest.fixture(scope="session")
def single(tiny):
    """Gives what a lone, plain worker replies to some streams."""
    with Gateway(tiny(), "--speculative-config=none") as gateway:
        yield lambda bodies: Streams(gateway.ready(), bodies).replies()


@pytest.fixture(scope="session")
def undisturbed(single):
    """What it gives for each kind of stream."""
    replies = single(KINDS)
    assert not any("error" in reply for reply in replies.values())
    assert (len(replies["stop"][0]["text"]), len(replies["characters"][0]["text"])) == (20, 49)
    assert len(replies["tool"][0]["call"]) > 100
    assert len(replies["sampled"][0]["logprobs"]) > 200
    assert len({replies["choices"][i]["text"] for i in range(3)}) == 3
    return replies


@pytest.fixture(scope="module")
def shared_replicas(tiny):
    flags = "--data-parallel-size=2", "--step-timeout=6", FAULTY, ADMIN
    with Gateway(tiny(), *flags, env=PLUGIN) as gateway:
        yield gateway.ready()


@pytest.fixture
def replicas(shared_replicas):
    """A gateway with two local workers. Both are there, with every block free, before and after."""
    gateway = shared_replicas
    for other in gateway.workers_when_idle(2):
        gateway.admin("drain", other["address"])
        warm_up(gateway).admin("add", other["address"])
    before = len(gateway.log)
    gateway.new = lambda name: gateway.events(name, before)
    yield gateway
    gateway.workers_when_idle(2)
