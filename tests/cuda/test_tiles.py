"""The table of tiles: it always has one, and none changes a product's bits."""

import dataclasses

import pytest
import torch

from llm_engine.backends.parameters import Activation, Routing
from llm_engine.models.quantization.rounding import ONLINE_QUANTIZERS
from tests.cuda.steps import h100
from tests.devices import ON_GPU
from tests.quantization.test_kernels import as_multiplied, weight_in

FORM_OF = {"fp8 in blocks": "fp8 in blocks", "packed": "int4 with zeros"}


@pytest.fixture(scope="module")
def table():
    from llm_engine.backends.cuda.tiles import read_table

    return read_table()


def test_every_kernel_has_a_tile_for_any_size_and_none_that_is_never_taken(table):
    from llm_engine.backends.cuda.kernels.linear import MOST_UNROLL

    def covers(cell, other):
        limits = zip((cell.tokens, cell.width), (other.tokens, other.width), strict=True)
        return all(own is None or (theirs is not None and own >= theirs) for own, theirs in limits)

    for card, kernels in table.items():
        assert kernels.keys() <= table["any"].keys()
        for kernel, cells in kernels.items():
            assert (cells[-1].tokens, cells[-1].width) == (None, None), (card, kernel)
            for i, cell in enumerate(cells):
                assert not any(covers(earlier, cell) for earlier in cells[:i]), (card, kernel, cell)
                # A warm-up runs only powers of two, and a segment is whole unrolled turns.
                assert (cell.tokens or 1).bit_count() == 1, (card, kernel, cell)
                assert MOST_UNROLL % cell.tile.unroll == 0, (card, kernel, cell)


def packed(backend, family, rows, inputs, activation, count=1):
    if family == "dense":
        plain = (torch.randn(count * rows, inputs) / inputs**0.5).half().float()
        stack = plain.view(count, rows, inputs) if count > 1 else plain
        return backend.pack(stack, None, activation), plain
    if family == "fp8":
        values = torch.randn(count * rows, inputs) / inputs**0.5
        weight = ONLINE_QUANTIZERS[family](values, values.device)
        plain = weight.widened()
    else:
        weight, plain = weight_in(FORM_OF[family], count * rows, inputs)
    stack = weight.stacked(count) if count > 1 else weight
    matrix = backend.pack_quantized(stack, None, activation)
    assert matrix.form.family == family.split()[0]
    return matrix, plain


def with_each_tile(backend, table, kernel, run):
    """Returns the one result that all the tiles of a kernel give, on every card of the table."""
    from llm_engine.backends.cuda.tiles import Cell

    tiles = {cell.tile for kernels in table.values() for cell in kernels.get(kernel, ())}
    assert len(tiles) > 1
    results = []
    for tile in tiles:
        backend.tiles.cells[kernel] = [Cell(None, None, tile)]
        results.append(run().cpu())
        assert torch.equal(results[-1], results[0]), tile
    return results[0].float()


@pytest.mark.parametrize("family", ["dense", "fp8", *FORM_OF])
@pytest.mark.parametrize(("kind", "rows", "inputs"), [("", 270, 376), (" in segments", 70, 2168)])
def test_every_tile_of_a_product_gives_the_same_bits(table, family, kind, rows, inputs):
    from llm_engine.backends.cuda.kernels.linear import count_segments

    backend = h100(torch.float16, batch_invariant=True)
    if not ON_GPU:  # so that a persistent program has several tiles
        backend._driver.chip = dataclasses.replace(backend.chip, multiprocessors=3 + 9 * bool(kind))
    matrix, plain = packed(backend, family, rows, inputs, Activation.GATED_SILU)
    assert (count_segments(matrix, backend.chip) > 1) == bool(kind)
    x = torch.randn(70 if kind else 130, inputs).half()
    given = x.to(backend.device)
    kernel = family.split()[0] + kind if kind else family
    got = with_each_tile(backend, table, kernel, lambda: backend.linear(given, matrix))
    gates, values = (as_multiplied(matrix, x.float()) @ plain.T).chunk(2, dim=1)
    expected = torch.nn.functional.silu(gates) * values
    # With a scale for each row, the whole sum is in tensor cores, which keep 14 bits of it.
    assert (got - expected).norm() < (2e-3 if family == "fp8" else 1e-3) * expected.norm()


@pytest.mark.parametrize("family", ["dense", "fp8 in blocks", "packed"])
def test_every_tile_of_experts_gives_the_same_bits_however_uneven_their_loads(table, family):
    backend = h100(torch.float16)
    up, ups = packed(backend, family, 2 * 40, 248, Activation.GATED_SILU, count=5)
    down, downs = packed(backend, family, 70, 40, Activation.NONE, count=5)
    x, logits = torch.randn(140, 248).half(), torch.randn(140, 5) + torch.tensor([0, 9, -9, 0, -2])
    given = x.to(backend.device), logits.to(backend.device), Routing(2), up, down
    kernel = f"{family.split()[0]} experts"
    got = with_each_tile(backend, table, kernel, lambda: backend.experts(*given))
    weights, chosen = logits.softmax(1).topk(2)
    expected = torch.zeros_like(got)
    for expert, (first, second) in enumerate(zip(ups.chunk(5), downs.chunk(5), strict=True)):
        gates, values = (as_multiplied(up, x.float()) @ first.T).chunk(2, dim=1)
        inner = (torch.nn.functional.silu(gates) * values).half().float()
        share = (weights * (chosen == expert)).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        expected += share * (as_multiplied(down, inner) @ second.T)
    assert (got - expected).norm() < 2e-3 * expected.norm()
