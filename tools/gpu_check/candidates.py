"""The tiles that tuning tries for each kernel. None of them changes an invariant result's bits."""

from dataclasses import replace

from llm_engine.backends.cuda.tiles import Tile

_NARROW = [
    Tile(16, 64, 4, 5, 2),
    Tile(16, 64, 4, 5, 4),
    Tile(16, 128, 4, 5),
    Tile(64, 32, 4, 6, 2),
    Tile(64, 32, 4, 4, 4),
    Tile(64, 64, 4, 6, 2),
    Tile(64, 64, 4, 3, 2),
    Tile(64, 128, 4, 4),
]
_WIDE = [
    Tile(64, 128, 4, 4),
    Tile(64, 128, 4, 4, 2),
    Tile(128, 64, 4, 4, 2),
    Tile(128, 128, 8, 5),
    Tile(128, 128, 8, 5, persistent=True),
]
# These leave no registers for a second tile of sums.
_WIDEST = [Tile(128, 256, 8, 4, persistent=True), Tile(256, 128, 8, 4, persistent=True)]
_PLAIN = [Tile(16, 64, 4, 6), Tile(32, 64, 4, 5), Tile(64, 64, 4, 4), Tile(128, 128, 8, 4)]
_GROUPED = [*_PLAIN, Tile(16, 128, 4, 4), Tile(32, 128, 4, 4), Tile(64, 128, 4, 4)]
_DECODED = [*_GROUPED, Tile(16, 128, 8, 6), Tile(128, 64, 4, 3), Tile(128, 128, 8, 3)]
_WIDEST_DECODED = Tile(256, 128, 8, 3)
_MOST_SPLIT = 1024  # tokens


def of_products(kernel: str, tokens: int, has_tma: bool) -> list[Tile]:
    """Those that suit so many tokens: none with mostly idle rows, or too small to feed itself."""

    def through_tma(tiles: list[Tile]) -> list[Tile]:
        return [replace(tile, tma=has_tma) for tile in tiles if tile.tokens >= 64]

    family, _, kind = kernel.partition(" ")
    if family == "packed":
        tiles = _DECODED + [_WIDEST_DECODED] * (not kind)
        tiles += through_tma(tiles)
    elif kind == "experts":
        tiles = [*_GROUPED, *_NARROW[:2], *[Tile(128, 256, 8, 4)] * (family == "dense")]
    elif kind == "in segments":
        tiles = _PLAIN + _NARROW[:1] + through_tma([*_WIDE[:-1], Tile(64, 64, 4, 6, 2)])
    else:
        tiles = _NARROW + through_tma(_WIDE + _WIDEST * (kind != "in blocks"))
    if kind == "in segments" and tokens <= _MOST_SPLIT:
        tiles += [replace(tile, split=True) for tile in tiles]
    return [
        tile
        for tile in dict.fromkeys(tiles)
        if tile.tokens <= max(tokens, 64) and tile.tokens * tile.rows >= min(16 * tokens, 64 * 64)
    ]


def of_attention(rows: int | None) -> list[Tile]:
    """From 64 rows, a warp must have 16 of them, since those tiles serve invariant mode."""
    if rows == 16:
        return [Tile(16, 0, warps, stages) for warps in (2, 4, 8) for stages in (2, 3, 4)]
    heights = [64] if rows else [64, 128]
    return [Tile(height, 0, height // 16, stages) for height in heights for stages in (2, 3, 4)]
