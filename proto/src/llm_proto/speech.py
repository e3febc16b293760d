"""Speech as the engine gets it: a piece of sound, as the input of Whisper's encoder."""

from typing import Any

from numpy.typing import NDArray

from llm_proto.media import Media

AUDIO = "audio"  # the modality
SAMPLE_RATE = 16_000
SAMPLES_PER_TOKEN = 320  # of the encoder's results; also the step from one timestamp to the next
WINDOW_TOKENS = 1500  # `max_source_positions` of every published Whisper: 30 seconds


def speech_input(samples: NDArray[Any], tokens: int = WINDOW_TOKENS) -> Media:
    """A request's `encoder_input`: mono samples, as int16 or as float32 from -1 to 1.

    The engine pads them with silence to the encoder's window of so many tokens.
    """
    return Media.of(AUDIO, samples, 0, tokens)
