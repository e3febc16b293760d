"""The image layout of Qwen2.5-VL."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from llm_proto.media import MAX_MEDIA_TOKENS
from llm_text.images.layouts import Cost, Laid, Layout, Size, Tile


class Qwen2VlLayout(Layout):
    """Keeps a picture in one piece, as near to its own size as the bounds allow."""

    token = "<|image_pad|>"
    written = f"<|vision_start|>{token}<|vision_end|>"
    options = ("min_pixels", "max_pixels")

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
