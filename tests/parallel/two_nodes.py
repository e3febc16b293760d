"""Two nodes on a cable. It must be run in a network namespace of its own, which is node 0's."""

import subprocess
import sys
from pathlib import Path

from llm_engine import SamplingParams
from llm_proto.transport.trust import TOKEN_VARIABLE
from tests.parallel.ranks import ranks_of, started
from tests.servers import PATIENCE, Gateway, Worker, is_gone, wait_for

NEAR, FAR = "198.18.0.1", "198.18.0.2"  # reserved for benchmarks
SECRET = {TOKEN_VARIABLE: "secret"}


def assert_serves_as_one_rank(folder, worker, env=None):
    with started(folder) as one:
        params = SamplingParams(temperature=0, max_tokens=30, logprobs=0, ignore_eos=True)
        [expected] = one.generate("Once upon a time", params, use_tqdm=False)[0].outputs
    with Gateway(folder, "--worker", worker.address, env=env) as gateway:
        body = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": 30, "logprobs": 0}
        status, reply = gateway.ready().call("/v1/completions", body | {"ignore_eos": True})
    assert (status, reply["choices"][0]["text"]) == (200, expected.text)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert abs(sum(scores) - expected.cumulative_logprob) < 1e-3


def main(folder, *layout):
    def ip(words, within=()):
        subprocess.run([*within, "ip", *words.split()], check=True)

    holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    own, other = Path("/proc/self/ns/net"), Path(f"/proc/{holder.pid}/ns/net")
    wait_for(lambda: own.readlink() != other.readlink())
    far = ["nsenter", f"--net={other}"]
    ip(f"link add cable type veth peer name cable netns {holder.pid}")
    for address, within in ((NEAR, ()), (FAR, far)):
        for words in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
            ip(words, within)
    flags = *layout, "--dtype=float32", "--nnodes=2", f"--master-addr={NEAR}"
    with (
        Worker(folder, *flags, "--node-rank=1", env=SECRET, within=far) as second,
        Worker(folder, *flags, env=SECRET) as first,
    ):
        assert_serves_as_one_rank(folder, first, SECRET)
        ranks = ranks_of(first.process) | ranks_of(second.process)
        assert sorted(ranks) == [1, 3]
        ip("link set cable down", far)
        assert (first.process.wait(PATIENCE), second.process.wait(PATIENCE)) == (1, 1)
        wait_for(lambda: all(map(is_gone, ranks.values())))
        assert "(on node 1) has stalled, or cannot be reached" in first.log
        assert "Rank 0 (on node 0) has stalled, or cannot be reached" in second.log


if __name__ == "__main__":
    main(*sys.argv[1:])
