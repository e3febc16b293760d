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
        prompts = [*map(encode, TEXTS), encode(LEDGER)[: 1100 if name == SMOL else 1001]]
    else:
        prompts = random_prompts([1, 5, 16, 17, 40, 100, 255, 700])
    outputs, logprobs = [], []
    for prompt in prompts:
        count = min(TOKENS, model.config.max_position_embeddings - len(prompt))
        ids = torch.tensor([prompt])
        ids = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count
        )
        with torch.no_grad():
            scores = model(ids).logits[0, :-1].log_softmax(-1)
        outputs.append(ids[0, len(prompt) :].tolist())
        logprobs.append(scores.gather(1, ids[0, 1:, None])[:, 0])
    return prompts, outputs, logprobs
