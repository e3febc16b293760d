"""Times the products of a layer of the 8B model, in each format and at each batch size."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_check.card import DTYPE, SCALED_MM, Card
from gpu_check.figures import attempt, report
from gpu_check.timing import copies, measure
from llm_engine.backends.contract import Backend
from llm_engine.backends.parameters import Activation, Matrix
from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.rounding import ONLINE_QUANTIZERS

_FP8, _TORCH_FP8, _FP8_BLOCKS = torch.float8_e4m3fn, "torch fp8", "fp8 in blocks"


class MatrixShape(NamedTuple):
    """A linear layer's weight, and the activation after it."""

    rows: int  # of the weight
    inputs: int
    activation: Activation = Activation.NONE


def shapes_of_8b(card: Card) -> dict[str, MatrixShape]:
    config = card.config("llama-8b")
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "qkv": MatrixShape(queries + 2 * keys, hidden),
        "output": MatrixShape(hidden, queries),
        "gate and up": MatrixShape(2 * inner, hidden, Activation.GATED_SILU),
        "down": MatrixShape(hidden, inner),
    }


def pack(backend: Backend, kind: str, weight: Tensor, activation: Activation) -> Matrix:
    """Packs the weight, quantized as by --quantization if `kind` is one of its values."""
    if kind == _FP8_BLOCKS:
        by_row = ONLINE_QUANTIZERS["fp8"](weight, backend.device)
        scales = by_row.scales.repeat_interleave(max(weight.shape[-1] // 128, 1), -1)
        return backend.pack_quantized(replace(by_row, scales=scales), None, activation)
    if kind == "mxfp4":  # with random codes
        codes = torch.randint_like(weight, 16, dtype=torch.int8)
        scales = torch.full_like(weight[..., ::32], 2**-7, dtype=torch.float32)
        blocks = Quantized.of_blocks(Coding.MXFP4, codes, scales)
        return backend.pack_quantized(blocks, None, activation)
    if quantizer := ONLINE_QUANTIZERS.get(kind):
        return backend.pack_quantized(quantizer(weight, backend.device), None, activation)
    return backend.pack(weight, None, activation)


def run(card: Card, *kinds: str) -> None:
    for kind in kinds:
        if kind == _TORCH_FP8 and card.driver.chip.capability < (8, 9):
            report(kind, not_run="this card has no FP8 tensor cores")
            continue
        for name, shape in shapes_of_8b(card).items():
            with attempt(f"{kind}, {name}"):
                _time(card, f"{kind}, {name}", kind, shape)
            card.driver.trim()


def _time(card: Card, name: str, kind: str, shape: MatrixShape) -> None:
    weight = card.random(shape.rows, shape.inputs) * shape.inputs**-0.5
    products: list[Callable[[Tensor], Tensor]]
    if kind == _TORCH_FP8:  # what FP8 tensor cores reach, with no activation after them
        size, dtype, one = weight.numel(), _FP8, torch.ones((), device=weight.device)
        scaled = partial(SCALED_MM, scale_a=one, scale_b=one, out_dtype=DTYPE)
        products = [partial(scaled, mat2=weight.to(_FP8).T) for _ in copies(card, size)]
    else:
        backend = card.backend(trusts_ptxas=True, batch_invariant=kind != "cuBLAS")
        make = partial(pack, backend, kind, weight, shape.activation)
        size, dtype = make().nbytes, DTYPE
        products = [partial(backend.linear, matrix=make()) for _ in copies(card, size)]
    for rows in card.size((1, 16, 64, 256, 1024, 8192), (1, 17)):
        x, flops = card.random(rows, shape.inputs, dtype=dtype), 2 * rows * weight.numel()
        measure(card, f"{name}, {rows:,} rows", [partial(p, x) for p in products], size, flops)
