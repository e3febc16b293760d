"""What transformers makes of a model."""

import functools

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


@functools.cache
def truth(name):
    """Prompts, and for each, transformers' greedy tokens and every token's logprob, in fp32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    if name in (SMOL, GPT2):
        encode = transformers.AutoTokenizer.from_pretrained(name).encode
        # GPT-2 has 1,024 positions, so its long prompt is followed by fewer tokens.
        batches = [[*map(encode, TEXTS)], [encode(LEDGER)[: 1100 if name == SMOL else 1001]]]
    else:
        # One at a time, since LongRoPE goes by the longest text of a batch.
        batches = [[prompt] for prompt in random_prompts([1, 5, 16, 17, 40, 100, 255, 700])]
    prompts = [prompt for batch in batches for prompt in batch]
    outputs = [output for batch in batches for output in _greedy(model, batch)]
    logprobs = []
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = torch.tensor([prompt + output])
        with torch.no_grad():
            scores = model(ids).logits[0, :-1].log_softmax(-1)
        logprobs.append(scores.gather(1, ids[0, 1:, None])[:, 0])
    return prompts, outputs, logprobs


def _greedy(model, prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    count = min(TOKENS, model.config.max_position_embeddings - width)
    ids = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=count)
    return ids[:, width:].tolist()


@torch.no_grad()
def across_ties(name, runs=32):
    """For each of `truth`'s texts, its logprobs in several runs: [runs, tokens].

    Where two experts all but tie, rounding to 16 bits may choose either, and both are right. So
    routers choose under noise of that size. A row whose choice stays is not touched.
    """
    prompts, outputs, logprobs = truth(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    generator = torch.Generator().manual_seed(0)

    def choose(router, inputs, exact):
        (x,) = inputs
        noisy = router.forward(x * (1 + 2**-8 * torch.randn(x.shape, generator=generator)))
        moved = (noisy[2].sort().values != exact[2].sort().values).any(-1, keepdim=True)
        return tuple(torch.where(moved, *pair) for pair in zip(noisy, exact, strict=True))

    for router in routers:
        router.register_forward_hook(choose)
    found = []
    for prompt, output, exact in zip(prompts, outputs, logprobs, strict=True):
        ids, rows = torch.tensor([prompt + output]), [exact]
        for _ in range(runs if routers else 0):
            scores = model(ids).logits[0, :-1].log_softmax(-1)
            rows.append(scores.gather(1, ids[0, 1:, None])[:, 0])
        found.append(torch.stack(rows))
    return found
