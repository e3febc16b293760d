"""The image layout of Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from collections.abc import Mapping
from typing import Any

from PIL import Image

from llm_proto.media import MAX_MEDIA_TOKENS
from llm_text.images.layouts import OnePieceLayout, Size


class Qwen2VlLayout(OnePieceLayout):
    """Keeps a picture as near to its own size as the bounds allow."""

    token = "<|image_pad|>"
    written = f"<|vision_start|>{token}<|vision_end|>"
    options = ("min_pixels", "max_pixels")
    usual_patch = 14

    def __init__(self, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        vision, size = config["vision_config"], preprocessor.get("size") or {}
        self.built = {
            "patch_size": vision.get("patch_size", self.usual_patch),
            "merge_size": vision.get("spatial_merge_size", 2),
            "temporal_patch_size": vision.get("temporal_patch_size", 2),
        }
        self.unit = int(self.built["patch_size"] * self.built["merge_size"])
        self.filter = Image.Resampling(preprocessor.get("resample", Image.Resampling.BICUBIC))
        self._most = int(preprocessor.get("max_pixels") or size.get("longest_edge", 28 * 28 * 1280))
        self._least = int(preprocessor.get("min_pixels") or size.get("shortest_edge", 56 * 56))

    def grid(self, size: Size) -> Size:
        unit, area = self.unit, math.prod(size)
        if max(size) > 200 * min(size):
            raise ValueError("one side of the image is over 200 times as long as the other")
        counts = [round(side / unit) for side in size]
        if math.prod(counts) * unit**2 > self._most:
            counts = [max(int(side / math.sqrt(area / self._most) / unit), 1) for side in size]
        elif math.prod(counts) * unit**2 < self._least:
            counts = [math.ceil(side * math.sqrt(self._least / area) / unit) for side in size]
        across, down = counts
        if across * down > MAX_MEDIA_TOKENS:
            raise ValueError(
                f"the image would take {across * down:,} tokens, and the limit is "
                f"{MAX_MEDIA_TOKENS:,}. Send a smaller one, or set max_pixels in "
                f"--mm-processor-kwargs to {MAX_MEDIA_TOKENS * unit**2:,} or less"
            )
        return across, down


class Qwen3VlLayout(Qwen2VlLayout):
    """The same with larger patches, in families that are also published for text alone."""

    is_optional = True
    usual_patch = 16
