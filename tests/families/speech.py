"""Small seeded Whisper checkpoints, real speech, and what transformers makes of both."""

import os
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.models import EOS, randomize, save_tokenizer

_MARKS = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech"
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE = range(EOS + 1, EOS + 7)
PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = range(EOS + 8, EOS + 11)
WINDOW = 75  # tokens: a second and a half
# By family, what differs. The second has the shape of large-v3's distilled relatives.
WHISPERS = {
    "whisper": {"num_mel_bins": 80, "decoder_layers": 2},
    "whisper-distilled": {"num_mel_bins": 128, "decoder_layers": 1, "tie_word_embeddings": False},
}
_LIBRIVOX = Path("/usr/share/pocketsphinx/test/data/librivox")


def save_whisper(family, folder):
    torch.manual_seed(0)
    ids = dict.fromkeys(["eos_token_id", "bos_token_id", "pad_token_id"], END)
    ids["decoder_start_token_id"] = START
    config = transformers.WhisperConfig(
        **ids | WHISPERS[family],
        vocab_size=NO_TIMESTAMPS + WINDOW + 2,
        d_model=64,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=70,
        decoder_attention_heads=4,
        decoder_ffn_dim=100,
        max_source_positions=WINDOW,
        max_target_positions=96,
        begin_suppress_tokens=None,
    )
    model = randomize(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        **ids,
        suppress_tokens=[*range(0, 250, 3), EOS, *range(START, NO_TIMESTAMPS)],
        begin_suppress_tokens=[*range(1, 250, 3), END],
        no_timestamps_token_id=NO_TIMESTAMPS,
        max_initial_timestamp_index=9,
        is_multilingual=True,
    )
    model.save_pretrained(folder)
    save_tokenizer(folder, None, [f"<|{mark}|>" for mark in (*_MARKS.split(), "notimestamps")])


def librivox():
    """Five clips of 3 to 7 seconds as int16 at 16 kHz, by path, from pocketsphinx-testdata."""
    if not _LIBRIVOX.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pocketsphinx-testdata is missing")
    clips = {}
    for path in sorted(_LIBRIVOX.glob("*.wav")):
        with wave.open(str(path)) as file:
            clips[path] = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return clips


def noise(length, seed=0):
    """Float32 samples that grow louder."""
    values = np.random.default_rng(seed).uniform(-1, 1, length) * np.linspace(0.01, 1, length) ** 3
    return values.astype(np.float32)


def their_features(samples, bands=80, tokens=1500):
    extractor = transformers.WhisperFeatureExtractor(bands)
    floats = samples / np.float32(2**15) if samples.dtype == np.int16 else samples
    options = {"sampling_rate": 16000, "max_length": tokens * 320, "return_tensors": "pt"}
    return extractor(floats, **options).input_features


@torch.no_grad()
def their_logprobs(model, request, output):
    """The logprobs of the whole vocabulary under transformers' rules, for each token of output."""
    config, rules, begin = model.config, model.generation_config, len(request.prompt)
    features = their_features(
        request.encoder_input.data, config.num_mel_bins, config.max_source_positions
    )
    ids = torch.tensor([[*request.prompt, *output[:-1]]]).long()
    steps = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensAtBeginLogitsProcessor(rules.begin_suppress_tokens, begin),
            transformers.SuppressTokensLogitsProcessor(rules.suppress_tokens),
        ]
    )
    if rules.no_timestamps_token_id not in request.prompt:
        steps.append(transformers.WhisperTimeStampLogitsProcessor(rules, begin))
    logits = model(features, decoder_input_ids=ids).logits
    ends = range(begin, begin + len(output))
    return torch.cat([steps(ids[:, :end], logits[:, end - 1]) for end in ends]).log_softmax(-1)
