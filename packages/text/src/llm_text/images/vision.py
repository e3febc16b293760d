"""Puts a request's images into its prompt."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from llm_proto.errors import InvalidRequest
from llm_proto.media import Media
from llm_proto.request import Tokens, prompt_too_long
from llm_proto.settings import ImageCount, MediaSettings
from llm_text.images.decoding import decode, stored_size
from llm_text.images.layouts import Laid, Layout, Tile
from llm_text.images.parts import Source
from llm_text.images.urls import UrlReader

MAX_SIZED_PIXELS = 80 * 2**20  # of a prompt, so that it fits into a message to a worker
_REMEMBERED = 8  # files, since each turn of a conversation sends its images again
_DECODERS = 4  # a picture can take 1 GB while it is decoded


class Vision:
    def __init__(self, layout: Layout, token_id: int, settings: MediaSettings) -> None:
        self.layout, self._token_id = layout, token_id
        self._most = (settings.limit_mm_per_prompt or ImageCount()).image
        self._urls = UrlReader(settings.allowed_media_domains)
        self._remembered = lru_cache(_REMEMBERED)(self._lay)
        self._decoders = threading.Semaphore(_DECODERS)

    def expand(
        self, prompt: str, sources: Sequence[Source], longest: int
    ) -> tuple[str, list[Tile]]:
        """The prompt with room for each image where it has the image token. It may fetch them."""
        if len(sources) > self._most:
            raise sources[self._most].refusal(
                f"there are {len(sources):,} images, and --limit-mm-per-prompt allows {self._most}"
            )
        first, *rest = prompt.split(token := self.layout.token)
        if len(rest) != len(sources):
            raise InvalidRequest(
                f"prompt: it has {token} {len(rest):,} times, for {len(sources):,} image(s). The "
                "model takes that text to mark an image's place, so it may stand nowhere else.",
                "prompt",
            )
        self._check_sizes(sources := self._urls.read(sources), longest)
        texts, tiles = [first], []
        for source, after in zip(sources, rest, strict=True):
            laid = (self._remembered if isinstance(source.content, bytes) else self._lay)(source)
            texts += laid.text, after
            tiles += laid.tiles
        return "".join(texts), tiles

    def place(self, tokens: Tokens, tiles: Sequence[Tile]) -> tuple[Media, ...]:
        """`tokens` are those of the expanded prompt."""
        places, counts = np.flatnonzero(tokens == self._token_id), [t.tokens for t in tiles]
        if len(places) != sum(counts):
            raise InvalidRequest(
                "truncate_prompt_tokens: it would cut an image.", "truncate_prompt_tokens"
            )
        starts = places[np.cumsum(counts) - counts].tolist()
        return tuple(
            Media.of("image", tile.pixels, start, tile.tokens)
            for tile, start in zip(tiles, starts, strict=True)
        )

    def _check_sizes(self, sources: Sequence[Source], longest: int) -> None:
        """Goes by the files' headers, since one picture can take a second to decode."""
        tokens = pixels = 0
        for source in sources:
            width, height = stored_size(source)
            try:
                least = min(map(self.layout.cost, [(width, height), (height, width)]))
            except ValueError as error:
                raise source.refusal(str(error)) from None
            tokens, pixels = tokens + least.tokens, pixels + least.pixels
            if tokens >= longest:
                raise prompt_too_long(f"over {tokens:,}", longest)
            if pixels > MAX_SIZED_PIXELS:
                raise source.refusal(f"the images come to over {MAX_SIZED_PIXELS:,} pixels in all")

    def _lay(self, source: Source) -> Laid:
        with self._decoders:
            return self.layout.lay(decode(source))
