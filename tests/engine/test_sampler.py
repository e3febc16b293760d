import numpy as np
import pytest
import torch
import transformers

from llm_engine.backends.buffers import Batch
from llm_engine.decoding.sampler import allocate_state, load_arrivals
from llm_engine.scheduling.output import NewRequestData
from llm_proto import SamplingParams
from llm_proto.request import Request


def sequences(backend, count, prompt=(0,), output=(), **params):
    """A state whose sequences have their slots as seeds; and the slots and ends of a step."""
    tokens = np.int32([*prompt, *output])
    state = allocate_state(backend, count, len(tokens) + 4)
    requests = [
        Request(i, np.int32(prompt), SamplingParams(seed=i, **params)) for i in range(count)
    ]
    load_arrivals(
        backend, state, [NewRequestData(r.id, r, tokens, len(tokens) - 1) for r in requests]
    )
    return state, *map(backend.upload, [np.arange(count, dtype=np.int32), np.ones(count, np.int32)])


def draw(backend, logits, *history, **params):
    """One token for each row of `logits`."""
    state, slots, ends = sequences(backend, len(logits), *history, **params)
    given = logits.to(backend.device, backend.activation_dtype, copy=True)
    chosen = backend.sample(given, slots, ends, state)
    batch = Batch(None, slots, None, ends, None, None, None, torch.zeros_like(ends))
    backend.commit(chosen, batch, len(logits), state)
    chosen, history = backend.download([chosen, state.tokens])()
    assert history[:, -4].tolist() == chosen.clip(0).tolist()
    assert torch.equal(given.cpu().float().nan_to_num(), logits.nan_to_num())
    return chosen.tolist()


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0},
        {"temperature": 1.5},
        {"top_k": 7},
        {"top_k": 5000},
        {"top_p": 0.6},
        {"top_p": 1e-50},
        {"min_p": 0.1},
        {"min_p": 1},
        {"temperature": 2, "top_k": 40, "top_p": 0.8, "min_p": 0.01},
        {"repetition_penalty": 3, "frequency_penalty": -0.7, "presence_penalty": 1.1},
        {"logit_bias": {0: 6, 1002: 7.5}, "min_tokens": 9999, "stop_token_ids": [0]},
    ],
)
@pytest.mark.parametrize(("dtype", "vocab"), [(torch.float32, 1003), (torch.bfloat16, 9001)])
def test_the_draws_are_those_of_the_reference(backends, params, dtype, vocab):
    both = backends(dtype)
    logits = (torch.randn(8 if both[0].interpreted else 64, vocab) * 3).to(dtype).float()
    history = torch.randint(vocab, (2, vocab // 4)).tolist()
    ours, reference = (draw(b, logits, *history, max_tokens=9999, **params) for b in both)
    assert ours == reference


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.6}, [transformers.TemperatureLogitsWarper(0.6)]),
        (
            {"temperature": 1.7, "min_p": 0.05, "top_k": 12, "top_p": 0.85},
            [
                transformers.TemperatureLogitsWarper(1.7),
                transformers.MinPLogitsWarper(0.05),
                transformers.TopKLogitsWarper(12),
                transformers.TopPLogitsWarper(0.85),
            ],
        ),
    ],
)
def test_draws_follow_the_filtered_distribution(backends, params, warpers):
    ours, _ = backends(max_num_seqs=6000)
    logits, draws = torch.randn(1, 30), 150 if ours.interpreted else 6000
    expected = transformers.LogitsProcessorList(warpers)(None, logits).softmax(-1)[0] * draws
    counts = torch.tensor(draw(ours, logits.repeat(draws, 1), **params)).bincount(minlength=30)
    kept = expected > 0
    assert counts[~kept].sum() == 0
    freedom = int(kept.sum()) - 1
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, 0),
        ({"repetition_penalty": 2}, 3),  # the prompt counts too
        ({"presence_penalty": -1.1}, 1),  # only the output counts, and once
        ({"frequency_penalty": -1.1}, 2),  # once for each time
        ({"logit_bias": {4: 4.1}}, 4),
        ({"logit_bias": {1: 4}, "repetition_penalty": 4}, 3),  # the bias is penalized too
        ({"stop_token_ids": [0], "min_tokens": 4}, 1),
        ({"stop_token_ids": [0], "min_tokens": 3}, 0),
    ],
)
def test_each_adjustment_means_what_it_does_in_vllm(backends, params, expected):
    logits = torch.tensor([[4.0, 3.0, 2.5, 2.1, 0.0]])
    for backend in backends():
        assert draw(backend, logits, [0], [1, 2, 2], temperature=0, **params) == [expected]


def test_top_k_keeps_ties(backends):
    ours, _ = backends()
    assert set(draw(ours, torch.tensor([[1.0, 0.9, 1.0]]).repeat(24, 1), top_k=1)) == {0, 2}


def test_top_k_among_tokens_that_share_a_lane(backends):
    ours, _ = backends()
    logits = torch.zeros(24, 4096 * 3 + 1)
    logits[:, ::4096] = torch.tensor([1.0, 1.01, 1.02, 1.03])
    assert set(draw(ours, logits, top_k=2)) == {4096 * 2, 4096 * 3}


@pytest.mark.parametrize("temperature", [0, 1])
def test_scores_that_are_not_finite_fail_their_row_alone(backends, temperature):
    logits = torch.tensor([[0, torch.nan], [0, 99], [torch.inf, 0], [-torch.inf] * 2])
    for backend in backends():
        assert draw(backend, logits, temperature=temperature) == [-1, 1, -1, -1]
