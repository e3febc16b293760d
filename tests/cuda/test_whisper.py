"""Whisper on the cuda backend."""

from dataclasses import replace

from tests.cuda.test_engine import load
from tests.families.test_whisper import (
    GREEDY,
    PROMPTS,
    SOUNDS,
    assert_equal_to,
    request_of,
    run,
    their_model,
)


def test_in_graphs_with_and_without_timestamps(tiny):
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 16}
    llm = load(tiny("whisper"), dtype="float32", **limits)
    requests = [request_of(SOUNDS[1], each, replace(GREEDY, max_tokens=3)) for each in PROMPTS[:2]]
    assert_equal_to(their_model(tiny("whisper")), requests, run(llm, requests), tolerance=5e-3)
