"""Each kernel of speculation against the reference backend."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from llm_engine.backends.input_buffers import InputBuffers
from tests.engine.test_kernels import fetch, ints, randn
from tests.engine.test_sampler import sequences


def read(backend, *tensors):
    return [array.tolist() for array in backend.download(tensors)()]


def with_histories(backend, histories, **params):
    state, slots, ends = sequences(
        backend, len(histories), [0] * (max(map(len, histories)) + 40), **params
    )
    for slot, history in enumerate(histories):
        backend.write(state.tokens[slot, : len(history)], np.int32(history))
    lengths = np.int32([len(history) for history in histories])
    backend.write(state.lengths, lengths)
    backend.write(state.computed, lengths - 1)
    return state, slots, ends


def matched(backend, histories, widths, least, most):
    state, slots, _ = with_histories(backend, histories)
    backend.drafting.match(slots, backend.upload(np.int32(widths)), least, most, state)
    rows = zip(histories, *read(backend, state.tokens, state.drafted, state.grades), strict=True)
    return [(tokens[len(history) :][:count], grade) for history, tokens, count, grade in rows]


def test_the_longest_and_then_the_latest_match_is_drafted(backends):
    cases = [
        ([1, 2, 3, 7, 8, 2, 3, 9, 1, 2, 3], [7, 8], 2),
        ([2, 3, 7, 7, 2, 3, 9, 8, 2, 3], [9, 8], 2),
        ([5, 6, 5, 6, 5, 6], [5, 6, 5, 6, 5], 3),  # it goes on in a loop
        ([1, 2, 3, 9, 3], [], 0),  # too short
        ([4], [], 0),
    ]
    for backend in backends():
        found = matched(backend, [case[0] for case in cases], [[9, 9, 2, 5, 9, 9]] * 5, 2, 8)
        assert found == [case[1:] for case in cases]


@pytest.mark.parametrize(("least", "most"), [(1, 3), (2, 16), (5, 40)])
def test_match(backends, least, most):
    random = np.random.default_rng(0)
    histories = [
        random.integers(kinds, size=n).tolist() for kinds, n in [(2, 1500), (9, 300), (1, 50)]
    ]
    histories += [histories[1] + histories[1][20:70], histories[0]]
    widths = [[0, 1, 2, 3, 7, 32]] * 4 + [[0] * 6]
    ours, reference = (matched(backend, histories, widths, least, most) for backend in backends())
    assert ours == reference
    assert ours[3][0][:2] == histories[1][70:72] or most == 3


def drafted_batch(backend, room, **params):
    """A prompt's chunk of 3, and streams with drafts of 2, 0 and 3 tokens."""
    state, *_ = with_histories(backend, [[9, 8], [1] * 9, [7], [6, 5, 4]], **params)
    backend.write(state.computed, np.int32([2]), np.array([1]))
    for end, chosen in enumerate([[11, 21, 5], [12, 22, 5], [-1, 23, 5], [14, -1, 5]], 1):
        given = chosen, [0, 3, 2], [end, end, 0]
        backend.drafting.propose(*(backend.upload(np.int32(column)) for column in given), state)
    buffers, counts = InputBuffers(backend, 16, 12), np.array([3, 1, 1, 1])
    tokens, entries = buffers.fill(np.array([1, 0, 2, 3]), counts, counts, room)
    batch = buffers.batch.first(tokens + room, entries + room)
    backend.drafting.append(batch, tokens, entries, state)
    backend.prepare(batch, state)
    return batch, state


@pytest.mark.parametrize("spare", [0, 3])
def test_drafts_become_entries_after_the_sequences(backends, spare):
    for backend in backends():
        batch, state = drafted_batch(backend, 5 + spare)
        successors = backend.drafting.successors(batch, state)
        assert read(
            backend, batch.sizes, batch.slots, batch.ends, batch.starts, batch.token_slots
        ) == [
            [11, 9],
            [1, 0, 2, 3, 0, 0, 3, 3, 3] + [0] * spare,
            [3, 1, 1, 1, 2, 3, 2, 3, 4] + [0] * spare,
            [0, *range(3, 12)] + [11] * spare,
            [1, 1, 1, 0, 2, 3, 0, 0, 3, 3, 3] + [-1] * spare,
        ]
        assert read(backend, batch.token_ids[:11], batch.positions[:11], successors) == [
            [1, 1, 1, 8, 7, 4, 11, 12, 21, 22, 23],
            [2, 3, 4, 1, 0, 2, 2, 3, 3, 4, 5],
            [1, 1, 1, 11, 0, 21, 12, 0, 22, 23, 0] + [0] * spare,
        ]


def test_commit_keeps_drafts_up_to_the_first_that_differs(backends):
    for backend in backends():
        batch, state = drafted_batch(backend, 6)
        chosen = backend.upload(np.int32([0, 11, -1, 21, 12, 13, 30, 23, 24, 0]))
        counts = backend.commit(chosen, batch, 4, state)
        assert read(
            backend, counts, batch.last_rows[:4], state.lengths, state.computed, state.drafted
        ) == [
            [[0, 0, 0], [2, 2, 0], [0, 0, 0], [3, 1, 0]],
            [2, 7, 4, 8],
            [5, 9, 2, 5],
            [4, 5, 1, 4],
            [0] * 4,
        ]
        first, chunked, broken, last = read(backend, state.tokens)[0]
        assert (first[:5], chunked[:9], broken[:2]) == ([9, 8, 11, 12, 13], [1] * 9, [7, 0])
        assert last[:5] == [6, 5, 4, 21, 30]


def test_an_entry_is_sampled_as_if_the_drafts_before_it_were_output(backends, put):
    params = {"repetition_penalty": 9.0, "top_k": 20}
    for backend in backends():
        logits = randn(backend, 10, 40).index_fill(1, torch.tensor([11, 12, 21, 22, 23]), 4)
        batch, state = drafted_batch(backend, 6, **params)
        given = put(backend, logits, backend.activation_dtype)
        (chosen,) = read(backend, backend.sample(given, batch.slots, batch.ends, state))
        plain, slots, ends = with_histories(
            backend, [[9, 8, 11, 12], [1], [1], [6, 5, 4, 21, 22]], **params
        )
        (alone,) = read(backend, backend.sample(given[[5, 0, 0, 7]], slots, ends, plain))
        assert [chosen[i] for i in (0, 5, 7, 9)] == [0, alone[0], alone[3], 0]


@pytest.mark.parametrize(
    "params",
    [{"temperature": 0}, {}, {"temperature": 2, "top_k": 40, "top_p": 0.8, "presence_penalty": 1}],
)
def test_weigh_and_settle(backends, put, params):
    both, results = backends(torch.bfloat16), []
    logits = (torch.randn(10, 1003) * 3).bfloat16().float()
    logits[:, [11, 12, 21, 22, 23]], logits[2, 0] = 8, torch.nan
    q = (logits[[1, 4, 3, 6, 7]] + torch.randn(5, 1003)).softmax(1)
    q[0, 11], q[2, 21] = 1e-9, 1e9  # one is sure to be accepted, and one is sure not to be
    for backend in both:
        batch, state = drafted_batch(backend, 6, **params)
        p = backend.drafting.weigh(
            put(backend, logits, backend.activation_dtype), batch.slots, batch.ends, state
        )
        chosen = put(backend, ints([77] * 10))
        backend.drafting.settle(
            chosen, p, put(backend, q), put(backend, ints([0, 0, 0, 2])), batch, state
        )
        results.append(fetch(backend, p, chosen))
    assert_close(*results, atol=1e-6, rtol=1e-4)
    p, chosen = results[0]
    assert p.sum(1).tolist() == pytest.approx([0, 1, 0, 1, 1, 1, 1, 1, 1, 0], abs=1e-5)
    assert chosen[[0, 2, 5, 8, 9]].tolist() == [77] * 5  # no draft follows these
    assert chosen[3] not in (21, 77)
    assert (chosen[1] == 11) == (p[1, 11] > 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_put_join_add_and_spread(backends, put, dtype):
    both, results = backends(dtype), []
    x, y, residual = randn(both[0], 5, 21), randn(both[0], 5, 2100), torch.randn(5, 21)
    for backend in both:
        ours, other = (put(backend, t, backend.activation_dtype) for t in (x, y))
        into, stream = put(backend, torch.zeros(7, 21)), put(backend, residual)
        backend.put(into, ours, put(backend, ints([6, -1, 0, 2, -1])))
        backend.add(stream, ours)
        joined, copy = backend.join([ours, other]), backend.join([stream], is_residual=True)
        spread = backend.drafting.spread(ours, put(backend, ints([-1, 20, 0, -1, 3] * 500)))
        picked = backend.gather(ours, put(backend, ints([-1, 4])))
        results.append([t.float() for t in fetch(backend, into, joined, copy, spread, picked)])
    assert_close(*results, atol=0, rtol=0)
    assert torch.equal(results[0][0][[6, 0, 2, 1]], torch.cat([x[[0, 2, 3]], torch.zeros(1, 21)]))
