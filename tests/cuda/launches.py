"""Single ops at real models' shapes, for a dry run. The tensors have no values."""

import dataclasses

import torch

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache
from llm_engine.backends.contract import Latent
from llm_engine.backends.cuda.kernels.lookup import sum_parts
from llm_engine.backends.ops.gates import GatedNorm
from llm_engine.backends.ops.sparse import Indexing
from llm_engine.backends.parameters import Activation, HeadOptions, Norm, Routing
from llm_engine.backends.quantized import Coding, Quantized
from tools.gpu_check.scan_steps import REAL_SCANS, Run, ScanPool

# A coding, the inputs in a group if it is not the whole row, and whether it has zeros.
FORMS = {
    "fp8": (Coding.FP8, None, False),
    "fp8 in blocks": (Coding.FP8, 128, False),
    "int8": (Coding.INT8, None, False),
    "int4": (Coding.INT4, 128, False),
    "int4 with zeros": (Coding.INT4, 32, True),
}


def _blocks(backend, coding, *shape):
    *outer, inputs = shape

    def each(columns):
        return backend.zeros(*outer, inputs // columns, dtype=torch.float32)

    levels = [each(inputs)] if coding is Coding.NVFP4 else []
    if coding.value.endswith("_k"):
        levels = [each(256)] if coding is Coding.Q6_K else [each(256), each(32), each(256)]
    codes = backend.zeros(*shape, dtype=torch.int8)
    return Quantized.of_blocks(coding, codes, each(coding.group), *levels)


def _matrix(backend, form, *shape, is_gated=False):
    activation = Activation.GATED_SILU if is_gated else Activation.NONE
    if form == "bf16":
        return backend.pack(backend.zeros(*shape, dtype=backend.dtype), None, activation)
    if form not in FORMS:
        return backend.pack_quantized(_blocks(backend, Coding(form), *shape), None, activation)
    (coding, group, has_zeros), (*outer, inputs) = FORMS[form], shape
    codes = backend.zeros(*shape, dtype=torch.int8)
    zeros = backend.zeros(*outer, inputs // (group or inputs), dtype=torch.int8)
    weight = Quantized(coding, codes, zeros.float(), zeros if has_zeros else None, inputs)
    return backend.pack_quantized(weight, None, activation)


def product(backend, form, rows, inputs, is_gated, tokens):
    matrix = _matrix(backend, form, rows, inputs, is_gated=is_gated)
    backend.linear(backend.zeros(tokens, inputs, dtype=backend.dtype), matrix)


def experts(backend, form, count, chosen, hidden, inner, tokens):
    up = _matrix(backend, form, count, 2 * inner, hidden, is_gated=True)
    x = backend.zeros(tokens, hidden, dtype=backend.dtype)
    logits = backend.zeros(tokens, count, dtype=torch.float32)
    backend.experts(x, logits, Routing(chosen), up, _matrix(backend, form, count, hidden, inner))


def attention(backend, heads, kv_heads, size, latent):
    """A mixed step, which takes the tile of decode and then that of prefill."""

    def ints(*shape):
        return backend.zeros(*shape, dtype=torch.int32)

    def rows(width, dtype=backend.dtype):
        return backend.zeros(4096, width, dtype=dtype)

    shape = AttentionShape(heads, kv_heads, size, 0.1, latent=latent)
    cache = LayerCache(shape, 16, backend.allocate_kv(shape, 4, 16), ints(256, 2048))
    batch = Batch(ints(2), ints(256), ints(257), ints(256), *map(ints, [4096] * 3), ints(256))
    if latent:
        parts = (Latent(rows(n * latent), rows(n * (size - latent))) for n in (heads, 1))
        backend.latent_attention(*parts, batch, cache, rows(size - latent, torch.float32))
    else:
        backend.attention(rows(heads * size, backend.query_dtype), batch, cache)


def attention_variant(backend, shape, options, has_sinks, reach):
    """A mixed step of a layer with head norms, from its projection on."""

    def ints(*shape):
        return backend.zeros(*shape, dtype=torch.int32)

    def floats(*shape):
        return backend.zeros(*shape, dtype=torch.float32)

    shape = AttentionShape(scale=0.1, **shape)
    blocks, sinks = backend.allocate_kv(shape, 4, 16), floats(shape.heads) if has_sinks else None
    bias = floats(shape.heads, 2 * reach + 1) if reach else None
    cache = LayerCache(shape, 16, blocks, ints(256, 2048), None, sinks, bias)
    rows = map(ints, [4096] * 3)
    batch = Batch(ints(2), ints(256), ints(257), ints(256), *rows, ints(256), last_seen=ints(4096))
    qkv = backend.zeros(4096, shape.heads * shape.head_size + shape.width, dtype=backend.dtype)
    rotary, norm = floats(8, shape.head_size), Norm(floats(shape.head_size), None, 1e-6)
    options = HeadOptions(query_scales=floats(8), **options)
    queries = backend.rotate_and_store(qkv, batch, cache, rotary, (norm, norm), options)
    backend.attention(queries, batch, cache)


def sparse(backend, heads, index_heads, is_interleaved, tokens):
    """A layer of DeepSeek V3.2 or GLM-5, with tables for 160k tokens."""

    def ints(*shape):
        return backend.zeros(*shape, dtype=torch.int32)

    def rows(width, dtype=backend.dtype):
        return backend.zeros(tokens, width, dtype=dtype)

    shape, rotary = AttentionShape(heads, 1, 576, 0.1, latent=512), rows(64, torch.float32)
    cache = LayerCache(shape, 16, backend.allocate_kv(shape, 4, 16), ints(2, 163840 // 16))
    batch = Batch(ints(2), ints(1), ints(2), ints(1), *map(ints, [tokens] * 3), ints(1))
    indexer = rows(index_heads * 128), rows(128), rows(index_heads, torch.float32)
    indexing = Indexing(2048, 128, is_interleaved, place=3)
    chosen = backend.choose_positions(*indexer, batch, cache, rotary, indexing)
    parts = (Latent(rows(n * 512), rows(n * 64)) for n in (heads, 1))
    backend.sparse_latent_attention(*parts, batch, cache, rotary, chosen)


def scan(backend, model, drafts, page):
    """A step of one sequence. A prompt's, unless it has drafts."""
    op = REAL_SCANS[model](backend, lambda *shape: backend.zeros(*shape, dtype=torch.float32))
    run = Run(1 if drafts else 4096, drafts)
    x = backend.zeros(run.tokens + drafts, sum(op.widths), dtype=backend.dtype)
    ScanPool(backend, op, 1, drafts, page).step([run], x)()


def gate(backend, width, size, gates_first):
    x, gates = backend.zeros(8, 2 * width, dtype=backend.dtype).chunk(2, dim=1)
    weight = backend.zeros(width, dtype=torch.float32)
    backend.gated_norm(x, gates, GatedNorm(weight, size, 1e-6, gates_first))


def attend_in_shards(backend):
    """One of three shards, at the 8B shape with a window, and then at DeepSeek's."""

    def ints(*shape):
        return backend.zeros(*shape, dtype=torch.int32)

    def rows(width):
        return backend.zeros(8, width, dtype=backend.dtype)

    def cache(shape):
        shape = dataclasses.replace(shape, shards=3, shard=1)
        return LayerCache(shape, 16, backend.allocate_kv(shape, 4, 16), ints(2, 64))

    batch = Batch(ints(2), ints(2), ints(3), ints(2), ints(8), ints(8), ints(8), ints(2))
    paged = cache(AttentionShape(32, 8, 128, 0.1, window=4096))
    if backend.kv_dtype == torch.uint8:
        paged = dataclasses.replace(paged, scales=backend.zeros(2, 8, dtype=torch.float32))
    rotary = backend.zeros(8, 128, dtype=torch.float32)
    queries = backend.rotate_and_store(rows(48 * 128), batch, paged, rotary, None)
    out, _ = backend.partial_attention(queries, batch, paged)
    backend.reweigh(out, backend.zeros(8, 3 * 32, dtype=torch.float32), 1, 3)
    sum_parts(out, torch.cat([out] * 3), 3)
    backend.partial_latent_attention(
        Latent(rows(128 * 512), rows(128 * 192)),
        Latent(rows(512), rows(64)),
        batch,
        cache(AttentionShape(128, 1, 576, 0.1, latent=512)),
        backend.zeros(8, 64, dtype=torch.float32),
    )


def multiply_in_each_form(backend):
    """At the 8B shapes and Mixtral's. Between them they take each tile, whole and in segments."""

    def rows(count, width):
        return backend.zeros(count, width, dtype=backend.dtype)

    def matrix(coding, group, *shape, has_zeros=False, is_ordered=False):
        *outer, inputs = shape
        codes, zeros = (
            backend.zeros(*outer, n, dtype=torch.int8) for n in (inputs, inputs // group)
        )
        order = backend.zeros(inputs, dtype=torch.int32) if is_ordered else None
        weight = Quantized(
            coding, codes, zeros.float(), zeros if has_zeros else None, inputs, order
        )
        activation = Activation.GATED_SILU if outer[-1] == 28672 else Activation.NONE
        return backend.pack_quantized(weight, None, activation)

    gptq = matrix(Coding.INT4, 128, 4096, 14336, has_zeros=True, is_ordered=True)
    for count in (1, 64, 4096):
        backend.linear(rows(count, 14336), gptq)
    backend.linear(rows(1, 4096), matrix(Coding.FP8, 128, 6144, 4096))
    backend.linear(rows(4096, 4096), matrix(Coding.INT8, 4096, 28672, 4096))
    up, down = matrix(Coding.INT4, 32, 8, 28672, 4096), matrix(Coding.FP8, 14336, 8, 4096, 14336)
    for count in (1, 4096):
        backend.experts(rows(count, 4096), rows(count, 8), Routing(2), up, down)
