"""The classic acceptance rule changes seeded output, but not its distribution."""

from collections import Counter

import pytest
import torch
import transformers

from llm_engine import LLM, SamplingParams
from tests import devices

PROMPT, TOKENS, LENGTH, TEMPERATURE = [64, 65, 66, 64, 66], [64, 65, 66], 5, 2.0
DRAWS = 4000


def distribution(folder):
    """Of the second to the fourth token, which are drafted; from transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    paths = torch.cartesian_prod(*[torch.arange(3)] * 4)
    ids = torch.cat([torch.tensor(PROMPT).expand(len(paths), -1), torch.tensor(TOKENS)[paths]], 1)
    with torch.no_grad():
        steps = (model(ids).logits[:, len(PROMPT) - 1 : -1, TOKENS] / TEMPERATURE).softmax(-1)
    return steps.gather(2, paths[..., None]).prod(1).view(3, 27).sum(0)


def outputs(llm, count):
    params = [
        SamplingParams(
            temperature=TEMPERATURE,
            seed=seed,
            max_tokens=LENGTH + 1,
            allowed_token_ids=TOKENS,
            logit_bias=dict.fromkeys(TOKENS, 15),
        )
        for seed in range(count)
    ]
    return [r.outputs[0].token_ids for r in llm.generate([PROMPT] * count, params, use_tqdm=False)]


def chi_square(found, expected):
    counts = Counter(9 * (b - 64) + 3 * (c - 64) + d - 64 for _, b, c, d, *_ in found)
    expected = expected * len(found)
    return float(((torch.tensor([counts[i] for i in range(27)]) - expected) ** 2 / expected).sum())


@pytest.mark.parametrize("method", ["draft_model", "eagle3", "ngram"])
def test_the_ratio_rule_keeps_the_targets_distribution(tiny, target, config_of, method):
    config = config_of(method, acceptance="ratio")
    if method == "draft_model":  # one that is nothing like the target
        config["model"] = str(tiny("llama"))
    llm = LLM(target, dtype="float32", max_num_seqs=32, speculative_config=config)
    found, stats = outputs(llm, DRAWS), llm._engine.scheduler.stats
    assert 0.05 < sum(stats.accepted_tokens) / stats.draft_tokens < 0.9
    assert chi_square(found, distribution(target)) < 54  # of 26 degrees of freedom, at p = 0.001
    assert chi_square(found, distribution(tiny("llama"))) > 200
    plain = outputs(LLM(target, dtype="float32", speculative_config="none"), 100)
    assert (found[:100] == plain) == (method == "ngram")


@pytest.mark.parametrize("backend", ["reference", *filter(None, [devices.CUDA])])
def test_each_backend_draws_the_same_under_it(tiny, backend):
    config = {"model": str(tiny("qwen2")), "acceptance": "ratio", "adaptive": False}
    settings = {
        "dtype": "float32",
        "max_num_seqs": 3,
        "max_num_batched_tokens": 16,
        "max_model_len": 32,
    }
    both = [
        LLM(tiny(), backend=b, speculative_config=config, num_gpu_blocks_override=9, **settings)
        for b in (backend, devices.HOST)
    ]
    assert outputs(both[0], 3) == outputs(both[1], 3)
    assert sum(both[0]._engine.scheduler.stats.accepted_tokens) > 0
