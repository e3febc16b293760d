"""Times the choice of tokens from the 8B model's vocabulary."""

from functools import partial

import numpy as np

from gpu_check.card import Card
from gpu_check.figures import attempt
from gpu_check.timing import measure
from llm_engine.decoding.sampler import allocate_state, load_arrivals
from llm_engine.scheduling.output import NewRequestData
from llm_proto.request import Request
from llm_proto.sampling import SamplingParams

_KINDS = {
    "greedy": SamplingParams(temperature=0),
    "temperature": SamplingParams(),
    "top-k and top-p": SamplingParams(top_k=50, top_p=0.9),
    "penalties": SamplingParams(repetition_penalty=1.1, frequency_penalty=0.5),
}


def run(card: Card) -> None:
    backend, vocabulary = card.backend(), card.config("llama-8b")["vocab_size"]
    prompt = np.arange(card.size(1024, 16), dtype=np.int32)
    for rows in card.size((1, 256), (2,)):
        state = allocate_state(backend, rows, 2 * len(prompt))
        slots = backend.upload(np.arange(rows, dtype=np.int32))
        ends, logits = backend.upload(np.ones(rows, np.int32)), card.random(rows, vocabulary)
        for kind, params in _KINDS.items():
            with attempt(name := f"{kind}, {rows:,} rows"):
                request = Request(0, prompt, params)
                new_requests = [
                    NewRequestData(slot, request, prompt, len(prompt) - 1) for slot in range(rows)
                ]
                load_arrivals(backend, state, new_requests)
                # In a step, too, the logits have just been written, and may be in the cache.
                sample = partial(backend.sample, logits, slots, ends, state)
                measure(card, name, [sample], logits.nbytes)
