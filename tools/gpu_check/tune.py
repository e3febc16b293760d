"""Times the candidates for each cell of the table of tiles, and rewrites this card's part of it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from gpu_check import candidates
from gpu_check.card import Card
from gpu_check.experts import real_experts
from gpu_check.figures import report
from gpu_check.paged import PagedStep, SequenceSpan, attention_of_8b
from gpu_check.products import MatrixShape, pack, shapes_of_8b
from gpu_check.timing import copies, time_launches
from llm_engine.backends.cuda import CudaBackend
from llm_engine.backends.cuda.kernels.linear import count_segments
from llm_engine.backends.cuda.packed import Packed
from llm_engine.backends.cuda.tiles import TILES_PATH, Cell, Table, Tile, card_name, read_table

# The form in which each kernel is timed. Where forms share one, it is the hungriest for registers.
_FORMS = {
    **dict.fromkeys(["dense", "dense in segments", "dense experts"], "bf16"),
    "fp8": "fp8",
    **dict.fromkeys(["fp8 in blocks", "fp8 in segments", "fp8 experts"], "fp8 in blocks"),
    **dict.fromkeys(["packed", "packed in segments"], "int4"),
    "packed experts": "mxfp4",
}
_TOKENS, _LOADS = (16, 64, 128, 256, 512, 1024, None), (1, 16, 32, 64, 128, None)
_MOST_TOKENS = 4096  # what stands for no limit
_ROUND_SECONDS = 0.001

Launches = Sequence[Callable[[], Tensor]]


@dataclass(frozen=True)
class Trial:
    """A cell of the table, the tiles to try in it, and the workloads that time them."""

    kernel: str
    tokens: int | None
    width: int | None
    tiles: Sequence[Tile]
    backend: CudaBackend
    workloads: Sequence[Launches]
    keeps_bits: bool = True

    def use(self, tile: Tile) -> None:
        self.backend._cached.clear()
        self.backend.tiles.cells[self.kernel] = [Cell(None, None, tile)]


def run(card: Card, share: str = "") -> None:
    """With a share such as 3/8, it only launches that part of the candidates, to compile them."""
    part, parts = map(int, (share or "0/1").split("/"))
    chosen: dict[str, list[Cell]] = {}
    for trial in _trials(card, is_timed=not share):
        if share:
            for tile in trial.tiles:
                if hash((tile, len(trial.kernel), trial.width or 0)) % parts == part:
                    _results(trial, tile)
        else:
            cell = Cell(trial.tokens, trial.width, fastest(card, trial))
            cells = chosen.setdefault(trial.kernel, [])
            if cells and (cells[-1].width, cells[-1].tile) == (cell.width, cell.tile):
                cells.pop()
            cells.append(cell)
            card.driver.trim()  # each timing has left a pool of graph memory
    if not share and not card.is_emulated:
        name, table = card_name(card.driver.chip), read_table()
        if "attention" in chosen:  # wider heads keep theirs
            known = card.backend().tiles.cells["attention"]
            chosen["attention"] += [cell for cell in known if cell.width is None]
        write_table(TILES_PATH, {**table, name: {**table.get(name, {}), **chosen}})


def fastest(card: Card, trial: Trial) -> Tile:
    """Returns the tile with the least product of times. One that changes a bit fails the job."""
    seconds: dict[Tile, list[float]] = {}
    first: list[Tensor] = []
    unlike = []
    for tile in trial.tiles:
        if results := _results(trial, tile):
            first = first or results
            if trial.keeps_bits and not all(map(torch.equal, results, first)):
                unlike.append(_describe(tile))
            else:
                seconds[tile] = [time_launches(card, w, _ROUND_SECONDS) for w in trial.workloads]
    ranked = sorted(seconds, key=lambda tile: math.prod(seconds[tile]))
    report(
        f"{trial.kernel}, up to {trial.tokens or 'any'} by {trial.width or 'any'}",
        ok=not unlike,
        other_bits=unlike,
        microseconds={_describe(t): [round(1e6 * s, 1) for s in seconds[t]] for t in ranked},
    )
    return ranked[0]


def write_table(path: Path, table: Table) -> None:
    """Writes a line for each cell, without the fields that have their defaults."""

    def line(cell: Cell) -> str:
        return json.dumps({"tokens": cell.tokens, "width": cell.width, "tile": _fields(cell.tile)})

    def block(name: str, items: list[str], brackets: str, indent: str) -> str:
        return f'{indent}"{name}": {brackets[0]}\n' + ",\n".join(items) + f"\n{indent}{brackets[1]}"

    def card(kernels: Mapping[str, Sequence[Cell]]) -> list[str]:
        return [block(k, [" " * 6 + line(c) for c in v], "[]", " " * 4) for k, v in kernels.items()]

    cards = [block(name, card(kernels), "{}", "  ") for name, kernels in table.items()]
    path.write_text("{\n" + ",\n".join(cards) + "\n}\n")


def _fields(tile: Tile) -> dict[str, int]:
    return {name: v for name, v in asdict(tile).items() if v and (name, v) != ("unroll", 1)}


def _describe(tile: Tile) -> str:
    return " ".join(name if v is True else f"{name[0]}{v}" for name, v in _fields(tile).items())


def _results(trial: Trial, tile: Tile) -> list[Tensor]:
    """Returns what the workloads give with this tile, or nothing if it does not fit the card."""
    trial.use(tile)
    try:
        return [workload[0]() for workload in trial.workloads]
    except OutOfResources:
        return []


def _trials(card: Card, is_timed: bool) -> Iterator[Trial]:
    chip, shapes = card.driver.chip, shapes_of_8b(card)
    families = ["dense"] + ["fp8"] * (chip.capability >= (8, 9))
    families += ["packed"] * (not chip.miscompiles_wgmma)
    whole = {4096: shapes["down"], 8192: shapes["qkv"], None: shapes["gate and up"]}
    narrow = {
        width: MatrixShape(*card.size((width or 2048, 8192), (32, 2048))) for width in (1024, None)
    }
    by_width: dict[str, Mapping[int | None, MatrixShape]] = {
        **dict.fromkeys(["dense", "fp8", "fp8 in blocks"], whole),
        **dict.fromkeys(["dense in segments", "fp8 in segments"], narrow),
        "packed": {None: shapes["gate and up"]},
        "packed in segments": {None: shapes["down"]},
    }
    for kernel, cases in by_width.items():
        for width, shape in cases.items() if kernel.split()[0] in families else ():
            yield from _products(card, kernel, width, shape, is_timed)
    for family in families:
        yield from _experts(card, f"{family} experts", is_timed)
    if chip.capability[0] >= 9 and not chip.miscompiles_wgmma:
        yield from _attention(card, is_timed)


def _products(
    card: Card, kernel: str, width: int | None, shape: MatrixShape, is_timed: bool
) -> Iterator[Trial]:
    backend = card.backend()
    weight = card.random(shape.rows, shape.inputs) * shape.inputs**-0.5
    make = partial(pack, backend, _FORMS[kernel], weight, shape.activation)
    matrices = [first := make()]
    assert isinstance(first, Packed)
    if (count_segments(first, backend.chip) > 1) != kernel.endswith("in segments"):
        return  # on this card, that shape takes another kernel's tiles
    matrices += [make() for _ in copies(card, matrices[0].nbytes)[1:] if is_timed]
    for tokens in card.size(_TOKENS, (None,)):
        rows = card.size(tokens or _MOST_TOKENS, 3)
        tiles = candidates.of_products(kernel, rows, card.driver.chip.capability[0] >= 9)
        x = card.random(rows if is_timed else 1, shape.inputs)
        launches = [partial(backend.linear, x, matrix) for matrix in matrices]
        yield Trial(kernel, tokens, width, card.size(tiles, tiles[:2]), backend, [launches])


def _experts(card: Card, kernel: str, is_timed: bool) -> Iterator[Trial]:
    routing, up, down = real_experts(card, backend := card.backend(), _FORMS[kernel])
    for load in card.size(_LOADS, (None,)):
        tiles = candidates.of_products(kernel, 2 * (load or 512), False)
        rows = card.size((load or 512) * up.count // routing.chosen, 3)
        x = card.random(rows if is_timed and load != 1 else 1, up.inputs)
        # One token's experts fit in the cache, so each launch has its own.
        routes = card.random(8 if load == 1 else 1, len(x), up.count, dtype=torch.float32)
        launches = [partial(backend.experts, x, logits, routing, up, down) for logits in routes]
        yield Trial(kernel, load, None, card.size(tiles, tiles[:2]), backend, [launches])


def _attention(card: Card, is_timed: bool) -> Iterator[Trial]:
    count, length = card.size((128, 1024), (2, 4)) if is_timed else (2, 4)
    decode = [[SequenceSpan(1, length)] * count, [SequenceSpan(1, length // 4)]]
    prefill = [[SequenceSpan(length, length)] * 4, [SequenceSpan(length, 8 * length)]]
    for rows, steps in ((16, decode), (64, decode), (None, prefill)):
        backend, shape = card.backend(), attention_of_8b(card)
        workloads = [[PagedStep(card, backend, shape, spans).launch()] for spans in steps]
        tiles = candidates.of_attention(rows)
        yield Trial(
            "attention", rows, 128, card.size(tiles, tiles[:2]), backend, workloads, rows != 16
        )
