"""How each family of models sizes a picture, cuts it up, and writes it into a prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_proto.media import MAX_MEDIA_TOKENS
from llm_proto.settings import ImageSizes

Size = tuple[int, int]  # width and height


class Cost(NamedTuple):
    tokens: int
    pixels: int


class Tile(NamedTuple):
    pixels: NDArray[np.uint8]
    tokens: int


class Laid(NamedTuple):
    text: str  # in place of the layout's `token`
    tiles: list[Tile]


class Layout(ABC):
    token: ClassVar[str]  # once for each image in a rendered prompt; then once for each embedding
    written: ClassVar[str]  # what a chat template writes for an image
    built: dict[str, Any]  # the processor's keys that can have only one value, for this model

    @abstractmethod
    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def lay(self, picture: Image.Image) -> Laid:
        """Raises `ValueError` if the model cannot take it."""

    @abstractmethod
    def cost(self, size: Size) -> Cost:
        """Of all the tiles that `lay` makes of a picture of this size. It raises as that does."""


class Tiles(Layout):
    """Idefics3's: square tiles row by row, and then the whole picture as one more."""

    token = written = "<image>"
    _AROUND = "<fake_token_around_image>"

    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        vision = config["vision_config"]
        self._side = int(vision["image_size"])
        self._tokens = (self._side // vision["patch_size"] // config.get("scale_factor", 2)) ** 2
        size = {k: v for k, v in (preprocessor.get("size") or {}).items() if v is not None}
        if odd := size.keys() - {"longest_edge"}:
            raise ValueError(f"size.{min(odd)} is not supported")
        self._longest = int(size.get("longest_edge", 4 * 364))
        self.built = {"max_image_size": {"longest_edge": self._side}, "image_seq_len": self._tokens}
        self._splits = preprocessor.get("do_image_splitting", True)
        self._filter = Image.Resampling(preprocessor.get("resample", Image.Resampling.LANCZOS))

    def lay(self, picture: Image.Image) -> Laid:
        side, run = self._side, self.token * self._tokens
        for size in self._resizings(picture.size):
            picture = picture.resize(size, self._filter)
        text, tiles = "", []
        if self._splits and max(picture.size) > side:
            pixels = np.asarray(picture)
            for row, strip in enumerate(np.vsplit(pixels, picture.height // side), 1):
                for column, tile in enumerate(np.hsplit(strip, picture.width // side), 1):
                    text += f"{self._AROUND}<row_{row}_col_{column}>{run}"
                    tiles.append(np.ascontiguousarray(tile))
                text += "\n"
            text += "\n"
        tiles.append(np.asarray(picture.resize((side, side), self._filter)))
        text += f"{self._AROUND}<global-img>{run}{self._AROUND}"
        return Laid(text, [Tile(tile, self._tokens) for tile in tiles])

    def cost(self, size: Size) -> Cost:
        parts = math.prod(self._resizings(size)[-1]) // self._side**2
        tiles = parts + 1 if self._splits and parts > 1 else 1
        return Cost(tiles * self._tokens, tiles * self._side**2)

    def _resizings(self, size: Size) -> list[Size]:
        first = _scaled(size, min(self._longest, 4096), 2)
        second = _scaled(first, _rounded_up(max(first), self._side), self._side)
        return [first, second] if self._splits else [first]


class Grid(Layout):
    """Qwen's: the picture in one piece, as near to its own size as the bounds allow."""

    token = "<|image_pad|>"
    written = f"<|vision_start|>{token}<|vision_end|>"

    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        vision, size = config["vision_config"], preprocessor.get("size") or {}
        self.built = {
            "patch_size": vision.get("patch_size", 14),
            "merge_size": vision.get("spatial_merge_size", 2),
            "temporal_patch_size": vision.get("temporal_patch_size", 2),
        }
        self._unit = int(self.built["patch_size"] * self.built["merge_size"])
        most = preprocessor.get("max_pixels") or size.get("longest_edge", 28 * 28 * 1280)
        self._most = min(int(most), MAX_MEDIA_TOKENS * self._unit**2)
        self._least = int(preprocessor.get("min_pixels") or size.get("shortest_edge", 56 * 56))
        self._filter = Image.Resampling(preprocessor.get("resample", Image.Resampling.BICUBIC))

    def lay(self, picture: Image.Image) -> Laid:
        pixels = np.asarray(picture.resize(self._resizing(picture.size), self._filter))
        tokens = self.cost(picture.size).tokens
        return Laid(self.token * tokens, [Tile(pixels, tokens)])

    def cost(self, size: Size) -> Cost:
        pixels = math.prod(self._resizing(size))
        return Cost(pixels // self._unit**2, pixels)

    def _resizing(self, sides: Size) -> Size:
        unit, area = self._unit, math.prod(sides)
        if max(sides) > 200 * min(sides):
            raise ValueError("one side of the image is over 200 times as long as the other")
        counts = [round(side / unit) for side in sides]
        if math.prod(counts) * unit**2 > self._most:
            counts = [max(int(side / math.sqrt(area / self._most) / unit), 1) for side in sides]
        elif math.prod(counts) * unit**2 < self._least:
            counts = [math.ceil(side * math.sqrt(self._least / area) / unit) for side in sides]
        across, down = counts
        return across * unit, down * unit


_LAYOUTS: dict[str, type[Layout]] = {"idefics3": Tiles, "smolvlm": Tiles, "qwen2_5_vl": Grid}
_BUILT = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}


def find_layout(files: ModelFiles, sizes: ImageSizes | None) -> Layout | None:
    """None for a model that takes no images."""
    config = files.read_json("config.json")
    if (layout := _LAYOUTS.get(str(config.get("model_type")))) is None:
        return None
    given = {k: v for k, v in msgspec.to_builtins(sizes or ImageSizes()).items() if v is not None}
    own = {"size", "do_image_splitting"} if layout is Tiles else {"min_pixels", "max_pixels"}
    if odd := given.keys() - own:
        raise SetupError(
            f"--mm-processor-kwargs: this model takes {' and '.join(sorted(own))}, not {min(odd)}."
        )
    try:
        found = layout(config, files.preprocessor | given)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise SetupError(f"Cannot read how {files.name!r} sizes images: {error!r}.") from None
    saved = files.preprocessor | files.read_json("processor_config.json")
    for key, built in (_BUILT | found.built).items():
        if saved.get(key) not in (None, built):
            raise SetupError(
                f"{key} is {saved[key]!r} in the model's image processor, and only {built!r} is "
                "supported."
            )
    return found


def _scaled(size: Size, longer: int, unit: int) -> Size:
    """The shorter side follows the longer, up to a multiple of `unit`."""
    aspect = size[0] / size[1]
    shorter = _rounded_up(max(int(longer / aspect if aspect >= 1 else longer * aspect), 1), unit)
    return (longer, shorter) if aspect >= 1 else (shorter, longer)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
