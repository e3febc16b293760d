"""The image layout of Gemma 3."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from llm_text.images.layouts import Cost, Laid, Layout, Size, Tile

_Box = tuple[int, int, int, int]  # left, top, right and bottom


class Gemma3Layout(Layout):
    """Squeezes a picture into one square. With "pan and scan", crops of a long one follow it."""

    token = written = "<start_of_image>"
    options = ("do_pan_and_scan",)
    is_optional = True

    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        self._side = side = int(config["vision_config"].get("image_size", 224))
        self._tokens = int(config.get("mm_tokens_per_image", 256))
        self.built = {"size": {"height": side, "width": side}, "image_seq_length": self._tokens}
        self._filter = Image.Resampling(preprocessor.get("resample", Image.Resampling.BILINEAR))
        self._scans = bool(preprocessor.get("do_pan_and_scan"))
        self._least_crop = int(preprocessor.get("pan_and_scan_min_crop_size") or 256)
        self._most_crops = int(preprocessor.get("pan_and_scan_max_num_crops") or 4)
        self._least_ratio = float(preprocessor.get("pan_and_scan_min_ratio_to_activate") or 1.2)

    @property
    def placeholder(self) -> str:
        return "<image_soft_token>"

    def lay(self, picture: Image.Image) -> Laid:
        text = one = f"\n\n{self.token}{self.placeholder * self._tokens}<end_of_image>\n\n"
        if crops := [picture.crop(box) for box in self._crops(picture.size)]:
            # The model was trained with these words.
            text = f"Here is the original image {one} and here are some crops to help you see "
            text += "better " + " ".join([one] * len(crops))
        squares = (part.resize((self._side,) * 2, self._filter) for part in [picture, *crops])
        return Laid(text, [Tile(np.asarray(square), self._tokens) for square in squares])

    def cost(self, size: Size) -> Cost:
        tiles = 1 + len(self._crops(size))
        return Cost(tiles * self._tokens, tiles * self._side**2)

    def _crops(self, size: Size) -> list[_Box]:
        """Equal parts along the longer side, which are about square."""
        shorter, longer = sorted(size)
        if not self._scans or longer / shorter < self._least_ratio:
            return []
        count = min(math.floor(longer / shorter + 0.5), longer // self._least_crop)
        count = min(max(count, 2), self._most_crops)
        if min(step := math.ceil(longer / count), shorter) < self._least_crop:
            return []
        cuts = [(i * step, min((i + 1) * step, longer)) for i in range(count)]
        return [(a, 0, b, shorter) if size[0] == longer else (0, a, shorter, b) for a, b in cuts]
