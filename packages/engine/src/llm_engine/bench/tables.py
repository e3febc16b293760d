"""Lays results out as lines of text."""

from collections.abc import Mapping, Sequence


def labelled(values: Mapping[str, str], width: int = 20) -> list[str]:
    return [f"{name:{width}}{value}" for name, value in values.items()]


def table(rows: Sequence[Mapping[str, str]], has_names: bool = False) -> list[str]:
    """Align rows under their keys. Cells stand to the right, but for a first column of names."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    align = str.ljust if has_names else str.rjust
    return ["  ".join([align(name, first), *map(str.rjust, row, widths)]) for name, *row in lines]
