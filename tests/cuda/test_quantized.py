"""What only the cuda backend's quantized kernels have: tiles, segments, and two kinds of chip."""

import dataclasses

import pytest
import torch

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.parameters import Activation
from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.backends.registry import create_backend
from llm_engine.layers.spans import spans
from llm_proto.settings import EngineSettings
from tests.cuda.test_families import GREEDY, assert_equal_to_the_reference
from tests.devices import CUDA, ON_GPU
from tests.engine.conftest import put
from tests.engine.test_kernels import DTYPES, fetch, ints, randn
from tests.models import random_prompts
from tests.quantization.test_kernels import as_multiplied

__all__ = ["put"]

BYTES = torch.arange(256).to(torch.int8)
E4M3 = BYTES.view(torch.float8_e4m3fn).float()


@pytest.fixture(params=[None] if ON_GPU else [(9, 0), (8, 0)], ids=str)
def backend(request, put):
    """On a small chip, where small shapes have segments. Its buffers start as poison."""

    def make(dtype, **settings):
        made = create_backend(EngineSettings(backend=CUDA, **settings), dtype)
        chip = made._driver.chip
        capability = request.param or chip.capability
        made._driver.chip = dataclasses.replace(chip, capability=capability, multiprocessors=2)
        made.empty = lambda *shape, dtype: put.empty(made, *shape, dtype=dtype)
        return made

    torch.manual_seed(0)
    return make


def product(backend, put, x, matrix):
    return fetch(backend, backend.linear(put(backend, x, backend.dtype), matrix))[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("coding", [Coding.INT8, Coding.INT4, Coding.FP8])
def test_every_code_is_decoded_exactly_in_every_place(backend, put, coding, dtype):
    ours, index = backend(dtype), (torch.arange(256)[:, None] + 3 * torch.arange(128)) % 256
    every = {Coding.INT4: BYTES >> 4, Coding.INT8: BYTES, Coding.FP8: BYTES * ~E4M3.isnan()}[coding]
    values = E4M3.nan_to_num(0) if coding is Coding.FP8 else every.float()
    weight = Quantized(coding, every[index], torch.ones(256, 1), None, 128)
    got = product(ours, put, torch.eye(128), ours.pack_quantized(weight, None, Activation.NONE))
    assert torch.equal(got.float(), values[index].T)


@pytest.mark.parametrize(
    ("coding", "outputs", "inputs", "activation", "dtype"),
    [
        (Coding.INT4, 60, 3100, Activation.GATED_SILU, torch.bfloat16),
        (Coding.INT8, 70, 1100, Activation.GELU, torch.float16),
        (Coding.INT4, 200, 200, Activation.GATED_GELU, torch.bfloat16),
    ],
)
def test_every_tile_gives_the_same_bits_with_segments_side_by_side_or_in_turn(
    backend, put, coding, outputs, inputs, activation, dtype
):
    ours, groups = backend(dtype), torch.arange(inputs) // 96
    limit = 8 if coding is Coding.INT4 else 128
    codes, zeros = (
        torch.randint(-limit, limit, (outputs, width), dtype=torch.int8)
        for width in (inputs, int(groups[-1]) + 1)
    )
    scales = torch.rand(zeros.shape) / limit / inputs**0.5
    weight, bias = Quantized.of(coding, codes, scales, zeros, groups), randn(ours, outputs)
    x, matrix = randn(ours, 130, inputs), ours.pack_quantized(weight, bias, activation)
    exact = create_backend(EngineSettings(backend="reference", device="cpu"), torch.float32)
    expected = exact.linear(x, exact.pack_quantized(weight, bias, activation))
    whole = product(ours, put, x, matrix)
    assert (whole - expected).norm() < (1e-6 + torch.finfo(dtype).eps) * expected.norm()
    for rows in (1, 17, 65):
        assert torch.equal(product(ours, put, x[-rows:], matrix), whole[-rows:])


def test_scales_beyond_the_range_of_fp16_keep_their_digits(backend, put):
    ours, codes = backend(torch.float16), torch.ones(2, 64, dtype=torch.int8)
    scales = torch.tensor([[2047, 3]]) * torch.tensor([[2.0**-40], [2.0**20]])
    table = ours.pack_quantized(
        Quantized(Coding.INT8, codes, scales, None, 64), None, Activation.NONE
    )
    (got,) = fetch(
        ours, ours.embed(put(ours, ints([8, 7, 6, 9])), dataclasses.replace(table, first=7))
    )
    assert torch.equal(got[:2], scales.flip(0).repeat_interleave(32, 1))
    assert not got[2:].any()


def test_a_weight_that_is_nan_shows_unless_it_has_no_input(backend, put):
    ours, codes = backend(torch.float16), torch.zeros(3, 32, dtype=torch.int8)
    codes[1, 4], codes[2, 31] = -1, 127
    for order in (None, ints([*range(31), -1])):
        weight = Quantized(Coding.FP8, codes, torch.ones(3, 1), None, 31, order)
        got = product(
            ours, put, torch.ones(1, 31), ours.pack_quantized(weight, None, Activation.NONE)
        )
        assert got.isnan().tolist() == [[False, True, False]]


@pytest.mark.parametrize("group", [256, 128], ids=["a scale for each row", "for each block"])
def test_fp8_activations_have_a_scale_for_each_row(backend, put, group):
    ours = backend(torch.bfloat16)
    codes = torch.randn(40, 256).to(torch.float8_e4m3fn).view(torch.int8)
    weight = Quantized(Coding.FP8, codes, torch.rand(40, 256 // group), None, 256)
    x = randn(ours, 6, 256) * 2.0 ** torch.tensor([[-60], [0], [60], [0], [0], [0]])
    x[3], x[4, 7], x[5, 9] = 0, torch.inf, torch.nan
    matrix = ours.pack_quantized(weight, None, Activation.NONE)
    assert (matrix.weight.dtype == torch.float8_e4m3fn) == (ours.chip.capability >= (8, 9))
    got, expected = product(ours, put, x, matrix).double(), as_multiplied(matrix, x[:3]).double()
    expected = expected @ weight.widened().double().T
    assert ((got[:3] - expected).norm(dim=1) < 2**-7 * expected.norm(dim=1)).all()
    assert not got[3].any()
    assert not got[4:].isfinite().any()
    (rows,) = fetch(ours, ours.embed(put(ours, ints([39, 2])), matrix))
    torch.testing.assert_close(rows, weight.widened()[[39, 2]], rtol=2**-8, atol=0)


def test_every_byte_is_stored_read_and_moved_as_it_is_beside_a_16_bit_cache(backend, put):
    """A lone key has all the weight, so attention gives its value back."""
    ours, shape = backend(torch.float16, kv_cache_dtype="fp8"), AttentionShape(1, 1, 64, 1.0)
    slots, values = torch.arange(4).int(), E4M3.view(4, 64)
    cache = LayerCache(shape, 16, ours.allocate_kv(shape, 4, 16), put(ours, slots[:, None]))
    columns = None, slots, ints(range(5)), None, None, slots * 0, slots, None
    batch = Batch(*(put(ours, column) for column in columns))

    def queries(values, batch, cache):
        qkv = put(ours, torch.cat([torch.zeros(4, 128), values], dim=1), ours.dtype)
        return ours.rotate_and_store(qkv, batch, cache, None, None)

    def assert_gives(queries, batch, cache, expected):
        (got,) = fetch(ours, ours.attention(queries, batch, cache))
        torch.testing.assert_close(got, expected.half(), atol=0, rtol=0, equal_nan=True)

    asked, saved = queries(values, batch, cache), torch.empty(4, 1, 2048, dtype=torch.uint8).numpy()
    assert_gives(asked, batch, cache, values)
    ours.read_blocks([cache.blocks], [0, 1, 2, 3], saved)
    ours.write_blocks([cache.blocks], [3, 2, 1, 0], saved)
    assert_gives(asked, batch, cache, values.flip(0))
    encoder, fine = spans(ours, shape, [1] * 4), randn(ours, 4, 64)
    assert_gives(queries(fine, encoder, encoder.caches[0]), encoder, encoder.caches[0], fine)


@pytest.mark.parametrize(("family", "quantization"), [("llama", "int4"), ("deepseek3", "fp8")])
def test_the_engine_equals_the_reference(tiny, family, quantization):
    settings = {"quantization": quantization, "kv_cache_dtype": "fp8"}
    settings |= {} if ON_GPU else {"max_num_batched_tokens": 8, "max_num_seqs": 2}
    settings |= {"enforce_eager": family == "deepseek3" and not ON_GPU}  # capturing is slow there
    prompts = random_prompts([9, 3])  # the longer, the likelier that a key rounds the other way
    assert_equal_to_the_reference(tiny(family), lambda m: m.generate(prompts, GREEDY), **settings)
