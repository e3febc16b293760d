"""Models with a recurrent state on the cuda backend: a family for each scan op."""

import pytest

from llm_engine import LLM, SamplingParams
from tests.cuda.test_engine import bits, load, run
from tests.devices import ON_GPU

FAMILIES = ["lfm2", "jamba", "nemotron-h-moe", "qwen3-next"] + ["kimi-linear"] * ON_GPU
DRAFTS = {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False, "prompt_lookup_min": 1}
SETTINGS = {"dtype": "float32", "max_model_len": 64}
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 256}
# With two tokens to choose from, a lookup is right about every second time.
PROMPTS = [[*range(28), 64, 65, 65, 64, 64], [65, 64]]
PARAMS = [
    SamplingParams(temperature=2, seed=2, max_tokens=new, allowed_token_ids=[64, 65], logprobs=0)
    for new in (6, 2)
]


@pytest.mark.parametrize("family", FAMILIES)
def test_in_graphs_with_drafts_and_from_a_checkpoint(tiny, family):
    settings = SETTINGS | LIMITS
    reference = LLM(tiny(family), backend="reference", device="cpu", **settings)
    llm = load(tiny(family), speculative_config=DRAFTS, batch_invariant=True, **settings)
    together = run(llm, PROMPTS, PARAMS)
    for got, wanted in zip(together, run(reference, PROMPTS, PARAMS), strict=True):
        ours, theirs = got.outputs[0], wanted.outputs[0]
        assert ours.token_ids == theirs.token_ids
        assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
    stats = llm._engine.scheduler.stats
    assert 0 < sum(stats.accepted_tokens) < stats.draft_tokens
    (again,) = run(llm, PROMPTS[0], PARAMS[0])
    assert again.num_cached_tokens > 0
    assert bits([again]) == bits(together[:1])
