"""The cuda backend's kernels for MXFP4, NVFP4 and GGUF's types."""

import pytest
import torch

from llm_engine.backends.parameters import Activation, Routing
from llm_engine.backends.quantized import E2M1, Coding, Quantized, concatenate
from llm_engine.backends.registry import create_backend
from llm_proto.settings import EngineSettings
from tests.cuda.test_families import GREEDY, assert_equal_to_the_reference
from tests.cuda.test_quantized import backend, product
from tests.devices import ON_GPU
from tests.engine.conftest import put
from tests.engine.test_kernels import DTYPES, fetch, ints, randn
from tests.quantization.blocks import FORMATS, block_weight
from tests.quantization.writers import copy_published

__all__ = ["backend", "put"]

NONE, GATED = Activation.NONE, Activation.GATED_SILU
# The bits that a weight takes, with its share of scales.
BITS = dict(zip(FORMATS, [4.25, 4.5, 8.5, 4.5, 5.5, 5, 6, 7], strict=True))


@pytest.fixture(scope="module")
def exact():
    return create_backend(EngineSettings(backend="reference", device="cpu"), torch.float32)


def assert_near(got, expected, dtype, roundings=1):
    assert (got - expected).norm() < (1e-6 + roundings * torch.finfo(dtype).eps) * expected.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("coding", FORMATS)
def test_every_code_is_decoded_exactly_in_every_place(backend, put, coding, dtype):
    """Each group has its own power of two, and any minimum is three steps."""
    ours, ((low, high), group, _) = backend(dtype), FORMATS[coding]
    codes = (torch.arange(high - low)[:, None] + 3 * torch.arange(256)) % (high - low) + low
    scales = 2.0 ** torch.randint(4, (len(codes), 256 // group))
    values, ones = torch.tensor(E2M1)[codes] if coding.is_e2m1 else codes, scales[:, :1] ** 0
    levels = [ones] if coding in (Coding.NVFP4, Coding.Q6_K) else []
    if coding in (Coding.Q4_K, Coding.Q5_K):
        values, levels = codes - 3, [ones, 3 * scales, ones]
    weight = Quantized.of_blocks(coding, codes.to(torch.int8), scales, *levels)
    got = product(ours, put, torch.eye(256), ours.pack_quantized(weight, None, NONE))
    assert torch.equal(got.float(), (values * scales.repeat_interleave(group, 1)).T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_scale_of_nvfp4_is_exact(backend, put, dtype):
    ours, every = backend(dtype), torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    scales = every.float().nan_to_num(0).view(32, 8).index_fill(1, torch.tensor(0), 448)
    scales = torch.cat([scales, every.float().nan_to_num(0).view(8, 32).T])
    codes = torch.arange(16).repeat(64, 8).to(torch.int8)
    weight = Quantized.of_blocks(Coding.NVFP4, codes, scales, torch.tensor(0.25))
    got = product(ours, put, torch.eye(128), ours.pack_quantized(weight, None, NONE))
    assert torch.equal(got.float(), weight.widened().T)


def test_mxfp4_keeps_scales_far_beyond_fp16(backend, put):
    ours = backend(torch.float16)
    scales = 2.0 ** (torch.tensor([[-100], [0], [100]]) - torch.tensor([0, 1, 15, 29]))
    weight = Quantized.of_blocks(Coding.MXFP4, torch.arange(16).repeat(3, 8).char(), scales)
    table = ours.pack_quantized(weight, None, NONE)
    assert torch.equal(
        fetch(ours, ours.embed(put(ours, ints(range(3))), table))[0], weight.widened()
    )


@pytest.mark.parametrize("coding", FORMATS)
def test_a_product_has_the_same_bits_in_any_batch(backend, put, coding):
    ours, (weight, plain) = backend(dtype := torch.bfloat16), block_weight(coding, 20, 2100)
    x, bias = randn(ours, 70, 2100), randn(ours, 20)
    matrix = ours.pack_quantized(weight, bias, NONE)
    whole = product(ours, put, x, matrix)
    assert_near(whole, x @ plain.T + bias, dtype)
    for rows in (1, 17):
        assert torch.equal(product(ours, put, x[-rows:], matrix), whole[-rows:])


@pytest.mark.parametrize("coding", FORMATS)
def test_a_table_stays_packed(backend, put, coding):
    ours, (weight, plain) = backend(torch.float16), block_weight(coding, 9, 512)
    table = ours.pack_quantized(weight, None, NONE)
    assert table.nbytes == 9 * (512 * BITS[coding] / 8 + 4)
    (rows,) = fetch(ours, ours.embed(put(ours, ints([8, 0, 3])), table))
    assert_near(rows, plain[[8, 0, 3]], torch.float16)


@pytest.mark.parametrize(
    ("codings", "bits"), [((Coding.Q4_K, Coding.Q6_K), 6), ((Coding.Q8_0, Coding.Q5_K), 8)]
)
def test_unlike_types_run_as_one_matrix_from_within_a_block(backend, exact, put, codings, bits):
    ours, parts = backend(torch.float16), [block_weight(each, 12, 512)[0] for each in codings]
    weight, x = concatenate([part.cut(range(40, 300)) for part in parts]), randn(ours, 3, 260)
    matrix = ours.pack_quantized(weight, None, GATED)
    assert matrix.form.bits == bits
    expected = exact.linear(x, exact.pack_quantized(weight, None, GATED))
    assert_near(product(ours, put, x, matrix), expected, torch.float16, 2)


@pytest.mark.parametrize("coding", [Coding.MXFP4, Coding.NVFP4, Coding.Q5_K, Coding.Q6_K])
def test_experts_with_biases(backend, exact, put, coding):
    ours = backend(torch.float16)
    layers = [
        (block_weight(coding, 3 * rows, inputs)[0].stacked(3), randn(ours, 3, rows), activation)
        for rows, inputs, activation in [(96, 160, Activation.GATED_CLAMPED), (70, 48, NONE)]
    ]
    x, logits = randn(ours, 20, 160), torch.randn(20, 3)
    matrices = [ours.pack_quantized(*layer) for layer in layers]

    def result(rows):
        given = put(ours, x[rows], ours.dtype), put(ours, logits[rows])
        return fetch(ours, ours.experts(*given, Routing(2), *matrices))[0]

    expected = exact.experts(x, logits, Routing(2), *(exact.pack_quantized(*x) for x in layers))
    assert_near(whole := result(slice(20)), expected, torch.float16, 2)
    assert torch.equal(result(slice(7, 8)), whole[7:8])


def test_the_engine_equals_the_reference_on_a_checkpoint_in_nvfp4(tmp_path):
    prompt, _ = copy_published("modelopt-mixed", tmp_path)
    settings = {} if ON_GPU else {"max_num_batched_tokens": 8, "max_num_seqs": 2}
    settings |= {"enforce_eager": not ON_GPU}  # capturing is slow there
    prompts = [prompt[:9], prompt[9:12]]
    assert_equal_to_the_reference(tmp_path, lambda m: m.generate(prompts, GREEDY), **settings)
