"""Compares the bits of three requests alone with their bits among many others."""

from dataclasses import replace

from gpu_check.card import Card
from gpu_check.engines import decoding, generate, random_prompts
from gpu_check.figures import report
from llm_engine.engine import Engine
from llm_proto.sampling import SamplingParams


def compare_bits(card: Card, engine: Engine, is_promised: bool) -> None:
    """Reports how many kept their bits. That can fail only where invariance is promised."""
    new = card.size(32, 3)
    greedy = SamplingParams(temperature=0, max_tokens=new, logprobs=2)
    sampled = replace(greedy, temperature=1, seed=1)
    params = [greedy, sampled, replace(sampled, top_k=50, top_p=0.9, frequency_penalty=0.5)]
    prompts = random_prompts(engine, card.size([8000, 700, 15], [18, 5, 1]), seed=0)
    others = card.size([9, 40] * 125, [3])

    alone = [
        generate(engine, [p], [own], "alone")[0] for p, own in zip(prompts, params, strict=True)
    ]
    with decoding(engine, others):
        among = generate(engine, prompts, params, "among")
    same = sum(ours == theirs for ours, theirs in zip(alone, among, strict=True))
    batch = min(reply.largest_batch for reply in among)
    values = {"requests": len(prompts), "with_the_same_bits": same, "in_batches_of": batch}
    check = {"ok": same == len(prompts) and batch > len(others)} if is_promised else {}
    report("alone and among others", **check, **values)
