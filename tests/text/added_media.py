"""A layout and a modality that the text package does not know, written as a plugin would."""

import numpy as np

from llm_text.images.layouts import Cost, Laid, Layout, Tile
from llm_text.media.processor import EncoderInput, MediaProcessor, ProcessedMedia


class Halves(Layout):
    """Cuts a square thumbnail into its top and its bottom, of two tokens each."""

    token = "<image>"
    written = "[<image>]"

    def __init__(self, config, preprocessor):
        self.side = config["thumbnail"]

    def lay(self, picture):
        halves = np.vsplit(np.asarray(picture.resize((self.side, self.side))), 2)
        return Laid("/".join([self.token * 2] * 2), [Tile(half, 2) for half in halves])

    def cost(self, size):
        return Cost(4, self.side**2)


class Frames(MediaProcessor):
    """A file is raw frames of float32, and each frame is one token."""

    token = written = "<audio>"
    accepted = "audio with a URL"

    def __init__(self, width):
        self.width = width

    @classmethod
    def load(cls, files, settings):
        return cls(files.text_config["hidden_size"])

    def read_part(self, part):
        match part:
            case {"type": "audio_url", "audio_url": {"url": str(url)}}:
                return url
        return None

    def min_tokens(self, sources):
        for source in sources:
            frames, rest = divmod(len(source.content), 4 * self.width)
            if rest or not frames:
                raise source.refusal("expected whole frames")
            yield frames

    def process(self, source):
        frames = np.frombuffer(source.content, np.float32).reshape(-1, self.width).copy()
        return ProcessedMedia(self.token * len(frames), [EncoderInput(frames, len(frames))])
