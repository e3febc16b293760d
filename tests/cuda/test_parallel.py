"""Several ranks on the cuda backend, each in a process of its own, against one rank."""

from contextlib import closing

import pytest
import torch

from llm_engine import SamplingParams
from tests.cuda.test_engine import load, run
from tests.devices import ON_GPU
from tests.models import random_prompts

LAYOUTS = {
    "tp2": {"tensor_parallel_size": 2},
    "pp2": {"pipeline_parallel_size": 2},
    "dcp2": {"decode_context_parallel_size": 2},
}
# Every rank runs each size of step at start-up, which takes the interpreter long.
LIMITS = {} if ON_GPU else {"max_num_batched_tokens": 8, "max_num_seqs": 2}
PROMPTS = random_prompts([700, 250, 3] if ON_GPU else [10, 1])
PARAMS = SamplingParams(temperature=0, max_tokens=32 if ON_GPU else 3, ignore_eos=True, logprobs=0)


def generate(llm):
    outputs = [result.outputs[0] for result in run(llm, PROMPTS, PARAMS)]
    return [o.token_ids for o in outputs], [o.cumulative_logprob for o in outputs]


@pytest.fixture(scope="module")
def one_rank(tiny):
    return generate(load(tiny("llama"), dtype="float32", enforce_eager=True, **LIMITS))


# Over gloo, the embedding, the head and each of two layers' ops among ranks break a decode graph.
CASES = [("dcp2", "nccl", 0), ("pp2", "nccl", 0), ("tp2", "gloo", 6), ("pp2", "gloo", 1)]
CASES += [("tp2", "nccl", 0), ("dcp2", "gloo", 12)] if ON_GPU else []  # dcp2 has the ops of tp2


@pytest.mark.parametrize(("layout", "transport", "breaks"), CASES)
def test_ranks_in_graphs_equal_one_rank(tiny, one_rank, layout, transport, breaks):
    if ON_GPU and transport == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    settings = LIMITS | LAYOUTS[layout] | {"distributed_backend": transport, "rank_timeout": 60}
    with closing(load(tiny("llama"), dtype="float32", **settings)) as llm:
        graphs, used = llm._engine.executor.runner._captured.graph, set()
        for bucket, launches in graphs._launches.items():
            assert bucket.mixed or len(launches) == 1 + 2 * breaks
            launches.append(lambda *_, bucket=bucket: used.add(bucket.mixed))
        tokens, logprobs = generate(llm)
    assert used == {False, True}
    assert tokens == one_rank[0]
    assert logprobs == pytest.approx(one_rank[1], abs=1e-3)
