"""What a model makes of one prompt."""

import torch

from llm_engine import LLM, SamplingParams
from tests.models import random_prompts

(PROMPT,) = random_prompts([60])
SMALL = {"max_model_len": 256, "kv_cache_memory_bytes": 2**24, "max_num_seqs": 2}


def scores_of(llm, **options):
    """The logprob of each token of the prompt but the first."""
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = llm.generate([{"prompt_token_ids": PROMPT}], params, use_tqdm=False, **options)
    found = zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    return torch.tensor([logprobs[token].logprob for token, logprobs in found])


def prompt_scores(model, **settings):
    llm = LLM(model, **{"backend": "reference", "dtype": "float32"} | SMALL | settings)
    try:
        return scores_of(llm)
    finally:
        llm.close()
