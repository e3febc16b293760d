"""Several nodes make one worker."""

import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from llm_proto.transport.trust import TOKEN_VARIABLE
from tests.parallel.two_nodes import SECRET, assert_serves_as_one_rank
from tests.servers import PATIENCE, Server, Worker, free_port, is_gone, program, wait_for


def test_two_nodes_in_two_network_namespaces(tiny):
    """The sums of four ranks cross the cable, and those of two stay in shared memory."""
    program("ip")
    apart = [program("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*apart, "true"]).returncode:
        pytest.skip("this user may not make a network namespace")
    command = [sys.executable, "-m", "tests.parallel.two_nodes", tiny("qwen3"), "-tp=4", "-dcp=2"]
    subprocess.run([*apart, *command], check=True)


def test_under_torchrun(tiny):
    where = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    flags = tiny(), "-pp=2", "--dtype=float32", "--listen=127.0.0.1:0"
    with Server("torch.distributed.run", *where, "-m", "llm_engine.worker", *flags) as torchrun:
        try:
            torchrun.address = torchrun.event("worker ready")["address"]
            assert_serves_as_one_rank(tiny(), torchrun)
            assert sorted(event["rank"] for event in torchrun.events("rank loaded")) == [0, 1]
            assert len(ranks := torchrun.process.children()) == 2
        finally:
            torchrun.process.terminate()
            torchrun.process.wait(PATIENCE)
        assert all(map(is_gone, ranks))


def test_strangers_are_kept_out_and_a_node_that_differs_is_named(tiny):
    flags = "-tp=2", "--nnodes=2", f"--master-port={(port := free_port())}"

    def talk_nonsense():
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)) as to:
            to.sendall(b"GET / HTTP/1.1\r\n" * 9)
            return True

    with Worker(tiny(), *flags, env=SECRET) as first:
        with Worker(tiny(), *flags, "--node-rank=1", env={TOKEN_VARIABLE: "guess"}) as stranger:
            wait_for(talk_nonsense)
            assert stranger.process.wait(PATIENCE) == 1
            assert "has another token" in stranger.log
        with Worker(tiny(), *flags, "--node-rank=1", "--block-size=32", env=SECRET) as second:
            for node in (first, second):
                assert node.process.wait(PATIENCE) == 1
                assert "Rank 1 (on node 1) differs from rank 0 in --block-size" in node.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-tp=2 --nnodes=2 --master-port=0 --join-timeout=0.5", "Rank 1 did not join within 0.5 s"),
        ("-tp=3 --nnodes=2", "cannot share 3 ranks evenly"),
        ("-tp=2 --nnodes=2 --node-rank=2", "must be below --nnodes"),
        ("-tp=2 --nnodes=2 --master-addr=198.18.0.1", "could join as a rank"),
        ("--parallel=auto --nnodes=2", "sees only this node"),
        ("--parallel=auto --data-parallel-size=2", "plans for all of this machine"),
    ],
)
def test_nodes_that_cannot_make_a_worker(tiny, flags, cause):
    with Worker(tiny(), *flags.split()) as worker:
        assert worker.process.wait(PATIENCE) == 1
        assert cause in worker.log
        assert "Traceback" not in worker.log
