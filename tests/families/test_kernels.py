"""The kernels for experts, adapters, latent attention and encoders, against the reference."""

import itertools

import pytest
import torch

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.contract import Latent
from llm_engine.backends.parameters import Activation, Adapters, Routing
from llm_engine.layers.spans import spans
from tests.engine.test_kernels import assert_near, fetch, ints, randn

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize(
    ("dtype", "routing"),
    [
        (torch.float32, {"chosen": 2}),
        (torch.float16, {"chosen": 3, "normalizes": False, "groups": 4, "chosen_groups": 2}),
        (torch.bfloat16, {"chosen": 4, "is_sigmoid": True, "groups": 3, "chosen_groups": 2}),
    ],
)
def test_experts(backends, put, dtype, routing):
    ours, reference = backends(dtype)
    up, down = torch.randn(12, 2 * 50, 77) / 9, torch.randn(12, 77, 50) / 7
    x, logits = randn(ours, 150, 77), randn(ours, 150, 12)
    logits[:, 3] += 2  # so that one expert has several tiles of rows
    logits = logits.to(ours.activation_dtype).float()
    bias = torch.randn(12) / 9 if "is_sigmoid" in routing else None

    def mixed(backend, rows):
        given = (put(backend, t[-rows:], backend.activation_dtype) for t in (x, logits))
        matrices = (
            backend.pack(up, None, Activation.GATED_SILU),
            backend.pack(down, None, Activation.NONE),
        )
        how = Routing(**routing, factor=1.5, bias=put(backend, bias))
        return fetch(backend, backend.experts(*given, how, *matrices))[0]

    whole = mixed(ours, 150)
    assert_near(whole, mixed(reference, 150), 2e-5 + 4 * torch.finfo(whole.dtype).eps)
    for rows in (1, 7, 40):
        assert torch.equal(mixed(ours, rows), whole[-rows:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("sizes", "activation"),
    [((48, 16, 16), Activation.NONE), ((50, 50), Activation.GATED_SILU), ((70,), Activation.GELU)],
)
def test_adapted_linear(backends, put, dtype, sizes, activation):
    ours, reference = backends(dtype)
    weight, ranks = torch.randn(sum(sizes), 77) / 9, ints([[32], [5], [16]]).repeat(1, len(sizes))
    a, b = torch.randn(3, len(sizes), 32, 80) / 9, torch.randn(3, sum(sizes), 32) / 6
    for i, rank in enumerate(ranks[:, 0]):
        a[i, :, rank:] = b[i, :, rank:] = a[..., 77:] = 0
    scales, counts, x = torch.rand(3, len(sizes)), [1, 40, 2, 1, 9], randn(ours, 53, 77)

    def product(backend, entries=range(5)):
        starts = [0, *itertools.accumulate(counts[i] for i in entries)]
        owners = ints([i for i in entries for _ in range(counts[i])])
        columns = ints([starts[-1], len(entries)]), ints(list(entries)), ints(starts)
        columns += (ints([counts[i] for i in entries]), owners, owners, owners, None)
        batch = Batch(
            *(put(backend, c) for c in columns), adapters=put(backend, ints([1, 0, -1, 2, 1]))
        )
        arranged = torch.stack([backend.arrange(one, activation) for one in b])
        tensors = a.flatten(1).to(dtype), arranged, ranks, scales
        adapters = Adapters(*(put(backend, t) for t in tensors), sizes, 32)
        rows = put(backend, x[sum(counts[: entries[0]]) :][: starts[-1]], backend.activation_dtype)
        matrix = backend.pack(weight, None, activation)
        adapted = backend.adapted_linear(rows, matrix, adapters, batch)
        return fetch(backend, adapted, backend.linear(rows, matrix))

    whole, plain = product(ours)
    assert_near(whole, product(reference)[0], 2e-5 + 4 * torch.finfo(whole.dtype).eps)
    assert (whole != plain).any(dim=1).tolist() == [True] * 41 + [False] * 2 + [True] * 10
    assert torch.equal(product(ours, range(3, 4))[0], whole[43:44])


@pytest.mark.parametrize("dtype", DTYPES)
def test_latent_attention(backends, put, dtype):
    ours, reference = backends(dtype)
    shape, length = AttentionShape(5, 1, 48 + 16, 0.15, latent=48), 150
    parts = [randn(ours, length, width) for width in (5 * 48, 5 * 40, 48, 16)]
    angles = torch.rand(length, 8) * 6

    def attend(backend, chunks):
        blocks = put(backend, backend.allocate_kv(shape, 10, 16).fill_(torch.nan))
        cache = LayerCache(shape, 16, blocks, put(backend, ints([[3, 9, 0, 5, 1, 8, 2, 7, 4, 6]])))
        rotary, results = put(backend, torch.cat([angles.cos(), angles.sin()], dim=1)), []
        for rows in torch.arange(length).int().split(chunks):
            columns = None, ints([0]), ints([0, len(rows)]), None, None, rows, rows * 0, None
            batch = Batch(*(put(backend, column) for column in columns))
            own = [put(backend, part[rows], backend.activation_dtype) for part in parts]
            out = backend.latent_attention(Latent(*own[:2]), Latent(*own[2:]), batch, cache, rotary)
            results += fetch(backend, out)
        assert blocks.shape[1] == 16 * (48 + 16)
        return torch.cat(results)

    whole = attend(ours, [length])
    assert_near(whole, attend(reference, [length]), 1e-5 if dtype == torch.float32 else 2e-3)
    assert torch.equal(attend(ours, [1, 1, 70, 1, 76, 1]), whole)


def test_attention_both_ways(backends, put):
    ours, _ = backends()
    shape, lengths, qkv = AttentionShape(2, 2, 32, 0.2), [1, 150, 17], torch.randn(168, 6 * 32)
    batch = spans(ours, shape, lengths)
    queries = ours.rotate_and_store(put(ours, qkv), batch, batch.caches[0], None, None)
    (got,) = fetch(ours, ours.attention(queries, batch, batch.caches[0]))
    for own, rows in zip(got.split(lengths), qkv.split(lengths), strict=True):
        heads = rows.view(-1, 3, 2, 32).permute(1, 2, 0, 3)
        expected = torch.nn.functional.scaled_dot_product_attention(*heads, scale=0.2)
        assert_near(own, expected.transpose(0, 1).flatten(1), 1e-5)
