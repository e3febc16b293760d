"""What transformers makes of a model."""

import functools
import sys
from typing import NamedTuple

import torch
import transformers

from tests.models import GPT2, SMOL, random_prompts

TOKENS = 64
TEXTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):\n",
    "Q: Why is the sky blue?\nA:",
    "1, 1, 2, 3, 5, 8,",
    "Les misérables est un roman de",
    "A",
]
LEDGER = " ".join(f"On day {i} the baker sold {i * 37 % 101} loaves." for i in range(200))


class Scores(NamedTuple):
    """For each token of a text but the first: the likeliest in its place, and its own logprob."""

    likeliest: list[int]
    logprobs: torch.Tensor


def prompts_for(name):
    if name not in (SMOL, GPT2):
        return random_prompts([1, 5, 16, 17, 40, 100, 255, 700])
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    # GPT-2 has 1,024 positions, so its long prompt is followed by fewer tokens.
    return [*map(encode, TEXTS), encode(LEDGER)[: 1100 if name == SMOL else 1001]]


def output_length(name, prompt):
    config = transformers.AutoConfig.from_pretrained(name)
    positions = getattr(config, "max_position_embeddings", sys.maxsize)  # Mamba has no limit
    return min(TOKENS, positions - len(prompt))


@functools.cache
def scores(name, texts):
    """The `Scores` of each text, which is a tuple. They take one pass, in fp32."""
    model = _load(name)
    return [_score(model, text) for text in texts]


@functools.cache
def truth(name):
    """Prompts, and for each, transformers' greedy tokens and every token's logprob, in fp32."""
    model, prompts, outputs, logprobs = _load(name), prompts_for(name), [], []
    model.generation_config.eos_token_id = None
    for prompt in prompts:  # one at a time, since LongRoPE goes by the longest text of a batch
        ids, count = torch.tensor([prompt]), output_length(name, prompt)
        mask = torch.ones_like(ids)
        ids = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=count)
        outputs.append(ids[0, len(prompt) :].tolist())
        logprobs.append(_score(model, prompt + outputs[-1]).logprobs)
    return prompts, outputs, logprobs


def across_ties(name, text, runs=32):
    """A text's logprobs in several runs: [runs, tokens].

    Where two experts all but tie, rounding to 16 bits may choose either, and both are right. So
    routers choose under noise of that size. A row whose choice stays is not touched.
    """
    model = _load(name)
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    generator = torch.Generator().manual_seed(0)

    def choose(router, inputs, exact):
        x, *rest = inputs
        noisy = router.forward(x * (1 + 2**-8 * torch.randn(x.shape, generator=generator)), *rest)
        moved = (_chosen(noisy) != _chosen(exact)).any(-1, keepdim=True)
        return tuple(torch.where(moved, *pair) for pair in zip(noisy, exact, strict=True))

    for router in routers:
        router.register_forward_hook(choose)
    return torch.stack([_score(model, text).logprobs for _ in range(runs if routers else 1)])


def _chosen(routed):
    """Llama 4's router gives no numbers of experts, but a weight of 0 for each of the others."""
    return routed[2].sort().values if len(routed) > 2 else routed[0] > 0


def _load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def _score(model, text):
    ids = torch.tensor([text])
    logprobs = model(ids).logits[0, :-1].log_softmax(-1)
    return Scores(logprobs.argmax(-1).tolist(), logprobs.gather(1, ids[0, 1:, None])[:, 0])
