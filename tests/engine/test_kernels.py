"""Each kernel against the reference backend."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.contract import Activation, Norm

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def fetch(backend, *tensors):
    return [torch.from_numpy(array) for array in backend.download(tensors)()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(("inputs", "outputs", "biased"), [(64, 128, False), (37, 70, True)])
def test_linear(backends, dtype, activation, inputs, outputs, biased):
    cpu, reference = backends(dtype)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs) if biased else None
    x, matrix = torch.randn(200, inputs), cpu.pack(weight, bias, activation)
    (whole,) = fetch(cpu, cpu.linear(x, matrix))
    expected = reference.linear(x, reference.pack(weight, bias, activation))
    assert_close(whole, expected, atol=1e-4, rtol=1e-4)
    for rows in [*range(1, 15), 97]:  # every tile height, and the same bits in each
        assert torch.equal(*fetch(cpu, cpu.linear(x[-rows:], matrix)), whole[-rows:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_and_gather(backends, dtype):
    cpu, _ = backends(dtype)
    weight, ids = torch.randn(77, 21), torch.randperm(77).int()
    weight[0, :3] = torch.tensor([1e-7, -0.0, 65504])  # the edges of fp16
    rows = cpu.embed(ids, cpu.pack(weight, None, Activation.NONE))
    (got,) = fetch(cpu, cpu.gather(rows, ids.argsort().int()))
    assert torch.equal(got, weight.to(dtype).float())


@pytest.mark.parametrize(("layer_norm", "added"), list(itertools.product([False, True], repeat=2)))
def test_norm(backends, layer_norm, added):
    norm = Norm(torch.randn(75), torch.randn(75) if layer_norm else None, 1e-5)
    start, update = torch.randn(19, 75) + 3, torch.randn(19, 75) if added else None
    results = []
    for backend in backends():
        residual = start.clone()
        results.append(fetch(backend, backend.norm(residual, update, norm), residual))
    assert_close(*results)


def attend(backend, shape, block_size, qkv, steps, rotary, norms):
    """Runs steps of {slot: tokens} over scattered blocks, in a pool that starts as all NaN."""
    slots, width = len(qkv), -(-qkv.shape[1] // block_size)
    order = torch.randperm(slots * width, generator=torch.Generator().manual_seed(1))
    blocks = backend.allocate_kv(shape, slots * width, block_size).fill_(torch.nan)
    cache = LayerCache(shape, block_size, blocks, order.view(slots, width).int())
    done, out = [0] * slots, torch.zeros(*qkv.shape[:2], shape.heads * shape.head_size)
    for step in steps:
        owners = ints([slot for slot, count in step.items() for _ in range(count)])
        positions = ints([done[slot] + i for slot, count in step.items() for i in range(count)])
        starts = ints([0, *itertools.accumulate(step.values())])
        batch = Batch(None, ints(list(step)), starts, None, positions, owners, None)
        rows = qkv[owners, positions]
        backend.rotate_and_store(rows, batch, cache, rotary, norms)
        (out[owners, positions],) = fetch(backend, backend.attention(rows, batch, cache))
        for slot, count in step.items():
            done[slot] += count
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "block_size", "normed"),
    [
        (AttentionShape(9, 3, 64, 0.125), 16, False),
        (AttentionShape(2, 2, 16, 0.3, window=5), 16, True),
        (AttentionShape(7, 1, 80, 0.1, window=300), 48, True),
    ],
)
def test_attention(backends, dtype, shape, block_size, normed):
    cpu, reference = backends(dtype)
    size = shape.head_size
    qkv = torch.randn(3, 600, (shape.heads + 2 * shape.kv_heads) * size)
    angles = torch.rand(600, size // 2) * 6
    norms = tuple(Norm(torch.rand(size) + 0.5, None, 1e-6) for _ in "qk") if normed else None
    extras = torch.cat([angles.cos(), angles.sin()], dim=1), norms
    mixed = [{2: 255, 0: 17}, {0: 1, 2: 1, 1: 40}, {2: 1, 1: 1}, {0: 30, 2: 343}]
    got = attend(cpu, shape, block_size, qkv, mixed, *extras)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-3  # a key may round the other way
    expected = attend(reference, shape, block_size, qkv, mixed, *extras)
    assert_close(got, expected, atol=tolerance, rtol=tolerance)
    one_by_one = attend(cpu, shape, block_size, qkv, [{2: 1}] * 600, *extras)
    assert torch.equal(one_by_one[2], got[2])


def test_values_beyond_fp16_saturate(backends):
    cpu, _ = backends(torch.bfloat16)
    qkv = torch.tensor([0.0, 1e6, -1e6]).repeat_interleave(16).view(1, 1, -1)
    out = attend(cpu, AttentionShape(1, 1, 16, 1.0), 16, qkv, [{0: 1}], None, None)
    assert out.unique().tolist() == [-65504]


@pytest.mark.parametrize("width", [0, 1, 20])
def test_logprobs(backends, width):
    logits, targets = torch.randn(5, 1003) * 9, ints([0, 1002, 7, 500, -1])
    assert_close(*(fetch(b, *b.logprobs(logits, targets, width)) for b in backends()))


def test_a_tensor_of_the_wrong_type_is_refused(backends):
    cpu, _ = backends()
    with pytest.raises(ValueError, match="indices cannot be int64"):
        cpu.gather(torch.zeros(2, 2), torch.tensor([0]))
