"""The table of the kernels' tiles, in `tiles.json`. `tools/gpu-check tune` rewrites a card's part.

A tile decides how fast a kernel is, and never the bits of an invariant result. What does decide
those, such as segments and the depth of a turn, is in the code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from llm_engine.backends.cuda.driver import DeviceProperties

TILES_PATH = Path(__file__).with_name("tiles.json")
ANY_CARD = "any"


@dataclass(frozen=True)
class Tile:
    """A program's share of a result, and the options of its launch."""

    tokens: int  # in attention, queries
    rows: int = 0  # of the weight
    warps: int = 4
    stages: int = 3  # at most; fewer if shared memory is short
    unroll: int = 1  # turns that are loaded at once
    tma: bool = False  # whether it loads through tensor descriptors
    persistent: bool = False  # whether a program takes many tiles in one pipeline
    split: bool = False  # whether each segment has its own programs


@dataclass(frozen=True)
class Cell:
    """A kernel's tile for up to so many tokens and so wide a matrix or head. None is no limit."""

    tokens: int | None
    width: int | None
    tile: Tile


# By card, and then by kernel. The first cell that fits is taken.
Table = Mapping[str, Mapping[str, Sequence[Cell]]]


@cache
def read_table(path: Path = TILES_PATH) -> Table:
    return msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, list[Cell]]])


def card_name(chip: DeviceProperties) -> str:
    return "sm_{}{}".format(*chip.capability)


class Tiles:
    """Chooses tiles for one card: its own where the table has them, and else common ones."""

    def __init__(self, chip: DeviceProperties) -> None:
        table = read_table()
        self.chip = chip
        self.cells = {**table[ANY_CARD], **table.get(card_name(chip), {})}

    def choose(self, kernel: str, tokens: int, width: int) -> Tile:
        """Returns a kernel's tile. Limits on tokens are powers of two, as a warm-up's sizes are."""
        return next(
            cell.tile
            for cell in self.cells[kernel]
            if tokens <= (cell.tokens or tokens) and width <= (cell.width or width)
        )
