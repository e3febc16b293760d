"""Looks for wrong and unsteady results in the kernels whose wgmma reads registers.

A ptxas before 13.3 can reuse such a register too soon. The backend then avoids these kernels, so
here it is told to trust whichever ptxas is at hand.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from gpu_check.card import DTYPE, Card
from gpu_check.figures import attempt, report
from gpu_check.paged import PagedStep, SequenceSpan, attention_of_8b
from gpu_check.products import MatrixShape, shapes_of_8b
from llm_engine.backends.cuda.ptxas import find_ptxas
from llm_engine.backends.quantized import BLOCK, Coding, Quantized


def run(card: Card) -> None:
    report("assembler", version=str(find_ptxas(card.driver.chip.capability)))
    for mode, is_invariant in {"default": True, "not invariant": False}.items():
        for cache in ("auto", "fp8"):
            with attempt(name := f"prefill attention, {mode}, KV {cache}"):
                settings = {"batch_invariant": is_invariant, "kv_cache_dtype": cache}
                _check_attention(card, name, **settings)
    for coding in (Coding.INT8, Coding.INT4, Coding.FP8):
        for matrix, shape in shapes_of_8b(card).items():
            with attempt(name := f"{coding.value}, {matrix}"):
                check_products(card, name, coding, shape)


def check_products(card: Card, name: str, coding: Coding, shape: MatrixShape) -> None:
    """Checks that quantized products are exact, and the same each time.

    Sums of small integers are exact in fp32, in any order. Only an activation may round.
    """
    backend, weight = card.backend(trusts_ptxas=True), _integer_weight(card, coding, shape)
    matrix = backend.pack_quantized(weight, None, shape.activation)
    wrong, unsteady = {}, {}
    for rows in card.size((1, 64, 4096), (1, 17)):
        x = _integers(card, 1, rows, shape.inputs).to(DTYPE)
        if coding is Coding.FP8:  # these are exact in e4m3, and their sums have under 14 bits
            x *= 64
            x[:, 0] = 448
        first = (launch := partial(backend.linear, x, matrix))()
        if card.only_compiles:
            continue
        exact = x.float() @ weight.widened().T
        if shape.activation.is_gated:
            gates, values = exact.chunk(2, dim=1)
            is_right = first.float().isclose(functional.silu(gates) * values, 2**-7, 2**-7)
        else:
            is_right = first == exact.to(DTYPE)
        wrong[f"{rows} rows"] = int((~is_right).sum())
        unsteady[f"{rows} rows"] = _count_unsteady(card, launch, first)
    if not card.only_compiles:
        is_ok = not any([*wrong.values(), *unsteady.values()])
        report(name, ok=is_ok, wrong_outputs=wrong, unsteady_repeats=unsteady)


def _check_attention(card: Card, name: str, **settings: object) -> None:
    backend, length = card.backend(trusts_ptxas=True, **settings), card.size(8192, 20)
    launch = PagedStep(
        card, backend, attention_of_8b(card), [SequenceSpan(length, length)]
    ).launch()
    first = launch().clone()  # the next launch overwrites it
    if not card.only_compiles:
        unsteady = _count_unsteady(card, launch, first)
        report(name, ok=not unsteady, unsteady_repeats=unsteady)


def _count_unsteady(card: Card, launch: Callable[[], Tensor], first: Tensor) -> int:
    """Counts the repeats that differ from `first`, as a NaN always does.

    The host does not wait between them, so that the card stays busy.
    """
    return int(torch.stack([(launch() != first).any() for _ in range(card.size(200, 2))]).sum())


def _integer_weight(card: Card, coding: Coding, shape: MatrixShape) -> Quantized:
    """Makes small integers in the form that --quantization gives, for the same kernels."""
    codes, groups, zeros = _integers(card, 7, shape.rows, shape.inputs), 1, None
    if coding is Coding.FP8:
        codes = codes.float().to(torch.float8_e4m3fn).view(torch.int8)
    if coding is Coding.INT4:
        groups = shape.inputs // BLOCK
        zeros = _integers(card, 3, shape.rows, groups)
    scales = _integers(card, 1, shape.rows, groups).abs().float() + 1
    return Quantized(coding, codes, scales, zeros, shape.inputs)


def _integers(card: Card, most: int, *shape: int) -> Tensor:
    return torch.randint(-most, most + 1, shape, dtype=torch.int8, device=card.driver.device)
