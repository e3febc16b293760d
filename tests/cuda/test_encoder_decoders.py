"""Cross-attention on the cuda backend."""

import pytest

from llm_engine import LLM, SamplingParams
from tests.cuda.test_engine import bits, load, run
from tests.devices import ON_GPU

SETTINGS = {"dtype": "float32", "max_model_len": 32}
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 32}
# One decoder runs past the length of its input.
PROMPTS = [[*range(19)], {"encoder_prompt": [65, 64], "decoder_prompt": [1, 2, 3]}]
PARAMS = SamplingParams(temperature=0, max_tokens=3, logprobs=0)


@pytest.mark.parametrize("family", ["t5"] + ["bart"] * ON_GPU)
def test_in_graphs_and_from_a_cached_input(tiny, family):
    reference = LLM(tiny(family), backend="reference", device="cpu", **SETTINGS | LIMITS)
    llm = load(tiny(family), batch_invariant=True, **SETTINGS | LIMITS)
    together = run(llm, PROMPTS, PARAMS)
    for got, wanted in zip(together, run(reference, PROMPTS, PARAMS), strict=True):
        ours, theirs = got.outputs[0], wanted.outputs[0]
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
    (again,) = run(llm, PROMPTS[0], PARAMS)
    assert again.num_cached_tokens == 19
    assert bits([again]) == bits(together[:1])
