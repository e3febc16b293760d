"""Attention's variants at their families' head sizes, against attention with no cache at all."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn.functional import rms_norm
from torch.testing import assert_close

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.cpu import CpuBackend
from llm_engine.backends.cpu.native import Kernels
from llm_engine.backends.ops.gates import soft_cap
from llm_engine.backends.parameters import HeadOptions, Norm
from llm_engine.backends.reference import ReferenceBackend
from llm_engine.layers.attention import Attention
from llm_engine.layers.attention_cache import AttentionCache
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings
from tests.engine.test_kernels import fetch, ints, randn

BLOCK, LENGTH, NO_BLOCK = 16, 300, 2**24
PICTURES = range(20, 60), range(245, 275)  # the second crosses into the next segment of keys
# Where steps end: never within a picture.
EDGES = 0, 1, 2, 20, 97, 98, 245, 275, 276, LENGTH


@dataclass(frozen=True)
class Variant:
    shape: AttentionShape
    options: HeadOptions = HeadOptions()  # noqa: RUF009
    turned: int = 0  # the elements of a head that rotate
    has_sinks: bool = False
    has_norms: bool = False
    reach: int = 0  # of a position bias
    both_ways: bool = False


VARIANTS = {
    "gpt-oss": Variant(AttentionShape(4, 2, 64, 0.125, 128), turned=64, has_sinks=True),
    "gemma 2": Variant(AttentionShape(2, 1, 256, 0.2, soft_cap=5.0), turned=256),
    "gemma 3 pictures": Variant(AttentionShape(3, 1, 32, 0.2, sees_ahead=True), has_norms=True),
    "gemma 4 sliding": Variant(
        AttentionShape(2, 2, 32, 0.2, 24, sees_ahead=True), HeadOptions(value_eps=1e-6), turned=32
    ),
    "gemma 4 full": Variant(
        AttentionShape(2, 1, 512, 0.05),
        HeadOptions(has_values=False, value_eps=1e-6),
        turned=512,
        has_norms=True,
    ),
    "mimo": Variant(
        AttentionShape(2, 2, 192, 0.07, v_head_size=128),
        HeadOptions(value_scale=0.707),
        turned=64,
        has_sinks=True,
    ),
    "llama 4": Variant(
        AttentionShape(3, 1, 128, 0.09, 90, is_chunked=True),
        HeadOptions(query_scales=1 + torch.arange(LENGTH) / LENGTH, is_interleaved=True),
        turned=128,
        has_norms=True,
    ),
    "t5 encoder": Variant(AttentionShape(2, 2, 64, 0.1), reach=128, both_ways=True),
    "t5 decoder": Variant(AttentionShape(2, 1, 32, 0.2), reach=21),
    "modernbert": Variant(AttentionShape(1, 1, 64, 0.125, 65), turned=64, both_ways=True),
}
variants = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


class Layer:
    """Random inputs of one layer for one sequence."""

    def __init__(self, backend, put, variant, scales=None):
        self.backend, self.put, self.variant, self.scales = backend, put, variant, scales
        shape = variant.shape
        self.widths = [shape.heads * shape.head_size, shape.kv_heads * shape.head_size]
        self.widths += [shape.kv_heads * shape.value_size] * variant.options.has_values
        self.qkv = randn(backend, LENGTH, sum(self.widths))
        self.angles = torch.rand(LENGTH, variant.turned // 2) * 6
        self.norms = torch.rand(2, shape.head_size) + 0.5 if variant.has_norms else None
        self.sinks = torch.randn(shape.heads) + 3 if variant.has_sinks else None
        self.bias = torch.randn(shape.heads, 2 * variant.reach + 1) if variant.reach else None
        self.last_seen = torch.zeros(LENGTH, dtype=torch.int32)
        for picture in PICTURES:
            self.last_seen[picture] = picture[-1]

    def expected(self):
        shape, options = self.variant.shape, self.variant.options
        queries, keys, *values = self.qkv.split(self.widths, dim=1)
        values = (values[0] if values else keys).view(LENGTH, shape.kv_heads, -1)
        if options.value_eps:
            values = rms_norm(values, [shape.value_size], eps=options.value_eps)
        queries, keys = self._turned(queries, 0), self._turned(keys, 1)
        if options.query_scales is not None:
            queries = queries * options.query_scales[:, None, None]
        owners = torch.arange(shape.heads) // (shape.heads // shape.kv_heads)
        scores = torch.einsum("qhd,khd->hqk", queries, keys[:, owners]) * shape.scale
        if shape.soft_cap:
            scores = (scores / shape.soft_cap).tanh() * shape.soft_cap
        if reach := self.variant.reach:
            ahead = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
            scores = scores + self.bias[:, ahead.clamp(-reach, reach) + reach]
        weights = scores.exp() * self._mask()
        totals = weights.sum(2) + (0 if self.sinks is None else self.sinks.exp()[:, None])
        mixed = torch.einsum("hqk,khd->qhd", weights / totals[..., None], values[:, owners])
        return mixed.flatten(1) * options.value_scale

    def run(self, edges=EDGES, shards=1):
        if shards == 1:
            return self._steps(self.variant.shape, edges)[0]
        shapes = [replace(self.variant.shape, shard=i, shards=shards) for i in range(shards)]
        outs, log_sums = zip(*(self._steps(shape, edges) for shape in shapes), strict=True)
        shares = torch.stack(log_sums).softmax(0).repeat_interleave(shapes[0].value_size, 2)
        return (torch.stack(outs) * shares).sum(0)

    def _turned(self, columns, which):
        heads, turned = (
            columns.reshape(LENGTH, -1, self.variant.shape.head_size),
            self.variant.turned,
        )
        if self.norms is not None:
            heads = rms_norm(heads, heads.shape[2:], self.norms[which], 1e-6)
        start = heads[..., :turned]
        is_interleaved = self.variant.options.is_interleaved
        halves = (start[..., ::2], start[..., 1::2]) if is_interleaved else start.tensor_split(2, 2)
        pairs = torch.complex(*halves) * (1j * self.angles[:, None]).exp()
        return torch.cat([pairs.real, pairs.imag, heads[..., turned:]], dim=2)

    def _mask(self):
        shape, key = self.variant.shape, torch.arange(LENGTH)
        seen = key <= (query := key[:, None])
        if self.variant.both_ways:
            return (key - query).abs() < (shape.window or LENGTH)
        for picture in PICTURES if shape.sees_ahead else ():
            seen[picture.start : picture.stop, picture.start : picture.stop] = True
        if shape.is_chunked:
            return seen & (key // shape.window == query // shape.window)
        return seen & (key > query - (shape.window or LENGTH))

    def _steps(self, shape, edges):
        """Returns the results, and any log sums. A block is gone once the engine may free it."""
        backend, width = self.backend, -(-LENGTH // (BLOCK * shape.shards))

        def put(tensor, dtype=None):
            return self.put(backend, tensor, dtype)

        blocks = backend.allocate_kv(shape, width, BLOCK)
        blocks.view(torch.uint8).fill_(255)
        table = put(torch.randperm(width).int()[None])
        tables = map(put, (self.scales, self.sinks, self.bias))
        cache = LayerCache(shape, BLOCK, put(blocks), table, *tables)
        manager = AttentionCache(backend, shape).spec.manager(None, 0, BLOCK * shape.shards)
        rotary = (
            put(torch.cat([self.angles.cos(), self.angles.sin()], 1))
            if self.variant.turned
            else None
        )
        norms = None if self.norms is None else tuple(Norm(put(w), None, 1e-6) for w in self.norms)
        options = replace(self.variant.options, query_scales=put(self.variant.options.query_scales))
        attend = backend.attention if shape.shards == 1 else backend.partial_attention
        key_counts, results = put(ints([LENGTH])) if self.variant.both_ways else None, []

        def stored(start, end):
            positions = torch.arange(start, end, dtype=torch.int32)
            columns = None, ints([0]), ints([0, end - start]), None, None, positions, positions * 0
            last_seen = put(self.last_seen[start:end])
            batch = Batch(*map(put, columns), None, key_counts=key_counts, last_seen=last_seen)
            rows = put(self.qkv[start:end], backend.activation_dtype)
            return backend.rotate_and_store(rows, batch, cache, rotary, norms, options), batch

        if self.variant.both_ways:
            stored(0, LENGTH)
        for start, end in itertools.pairwise(edges):
            backend.synchronize()
            table[0, : int(manager.first_needed(torch.tensor(start).numpy()))] = NO_BLOCK
            queries, batch = stored(start, end)
            if start % 2:  # as a later layer does, which shares this one's cache
                rows = put(self.qkv[start:end, : self.widths[0]], backend.activation_dtype)
                reader = replace(options, has_keys=False)
                queries = backend.rotate_and_store(rows, batch, cache, rotary, norms, reader)
            result = attend(queries, batch, cache)
            results.append(fetch(backend, *([result] if shape.shards == 1 else result)))
        return [torch.cat(parts).float() for parts in zip(*results, strict=True)]


def error(got, expected):
    """The largest relative error of a token."""
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())


@variants
@pytest.mark.parametrize("shards", [1, 3])
def test_the_reference(put, variant, shards):
    layer = Layer(ReferenceBackend(EngineSettings(), torch.float32), put, variant)
    assert error(layer.run(shards=shards), layer.expected()) < 1e-5


@variants
def test_a_kernel_is_near_and_gives_the_same_bits_in_any_chunks(backends, put, variant):
    layer = Layer(backends(torch.float16)[0], put, variant)
    assert error(got := layer.run(), layer.expected()) < 3e-3
    assert torch.equal(layer.run([0, LENGTH]), got)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma 4 sliding", "llama 4", "t5 decoder"])
def test_shards_add_up(backends_in_each_mode, put, name):
    layer = Layer(backends_in_each_mode(torch.float16)[0], put, VARIANTS[name])
    assert error(layer.run([0, 1, 97, 98, LENGTH], shards=2), layer.expected()) < 3e-3


@pytest.mark.parametrize("name", ["gemma 2", "gemma 4 full", "mimo"])
def test_an_8_bit_cache_with_scales(backends, put, name):
    ours, reference = backends(torch.float16, kv_cache_dtype="fp8")
    scales = torch.tensor([[0.3, 0.01], [0.02, 1.7]])[:, : VARIANTS[name].shape.kv_heads]
    layer = Layer(ours, put, VARIANTS[name], scales)
    got = layer.run([0, LENGTH - 1, LENGTH])
    layer.backend = reference
    assert error(got, layer.run([0, LENGTH])) < 1e-2 < error(got, layer.expected()) < 0.25


@variants
def test_the_cpus_caches_of_float32_and_int16_on_any_threads(isa, put, monkeypatch, variant):
    monkeypatch.setattr(Kernels, "fastest_products", "int16")
    for dtype, kept, near in (
        (torch.float32, torch.float32, 1e-5),
        (torch.bfloat16, torch.int16, 2e-3),
    ):
        layer = Layer(CpuBackend(EngineSettings(threads=1), dtype), put, variant)
        assert layer.backend.cache_dtype(variant.shape) == kept
        assert error(got := layer.run([0, LENGTH]), layer.expected()) < near
        layer.backend = CpuBackend(EngineSettings(threads=3), dtype)
        assert torch.equal(layer.run(), got)


def test_the_soft_cap_of_logits_is_precise_at_any_size(backends, put):
    ours, _ = backends()
    x = torch.randn(3, 20001) * torch.tensor([[1e-4], [10], [1e4]])
    x[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    soft_cap.bind(ours)(got := put(ours, x), 30.0)
    expected = (30 * (x.double() / 30).tanh()).float()
    assert_close(*fetch(ours, got), expected, rtol=2e-6, atol=0, equal_nan=True)


def test_a_backend_with_attention_of_its_own_refuses_variants_that_it_does_not_claim():
    class Own(ReferenceBackend):
        def attention(self, queries, batch, cache):
            raise NotImplementedError

    plain = Attention(
        Own(EngineSettings(), torch.float32), 0, AttentionShape(1, 1, 16, 1), None, None
    )
    for change in {"sinks": torch.zeros(1)}, {"shape": VARIANTS["gemma 2"].shape}:
        with pytest.raises(SetupError, match="has only plain attention"):
            replace(plain, **change)
    with pytest.raises(SetupError, match="has only plain attention"):
        plain.with_options(value_scale=0.5)
