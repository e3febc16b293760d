"""The options of a transcription."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from llm_proto.errors import InvalidRequest
from llm_proto.sampling import SamplingParams
from llm_proto.validation.fields import check_fields, pick_fields


@dataclass(kw_only=True)
class TranscriptionParams:
    """How to transcribe. The options of sampling have the ranges of `SamplingParams`."""

    language: str | None = None  # that is spoken; by default it is detected
    prompt: Annotated[str, Meta(max_length=2**16)] = ""  # for the spelling of names, and the style
    temperature: float = 0.0
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        self.sampling()

    def sampling(self) -> SamplingParams:
        return SamplingParams(**pick_fields(SamplingParams, vars(self)))


def too_large(limit: int) -> InvalidRequest:
    return InvalidRequest(
        f"file: it is over the limit of {limit:,} bytes. Compress or split it, or raise "
        "--max-audio-bytes.",
        "file",
        "audio_too_large",
    )
