"""What a transcription does with the model's replies, which are scripted here."""

import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from llm_proto.errors import InvalidRequest
from llm_proto.hub.model_files import ModelFiles
from llm_text import Delta, Segment, TextModel, TranscriptionParams
from llm_text.speech.subtitles import cue
from llm_text.speech.transcription import PIECES_IN_FLIGHT
from tests.recordings import RATE, WHISPER, clips, talk

FIRST_TIMESTAMP, END = 50364, 50257


@pytest.fixture(scope="module")
def text():
    return TextModel(ModelFiles(WHISPER))


def scored(logprob, **more):
    return SimpleNamespace(chosen=SimpleNamespace(logprob=logprob), **more)


def run(text, samples, say, hear=lambda request: ("en", 0.0), order=1, **params):
    """`say` gives a request's text and timestamps, and None for a reply that is cut off."""
    transcription = text.speech.transcription(samples, TranscriptionParams(**params), 448)
    transcription.asked, transcription.most_at_once, running = [], 0, []

    def reply(request):
        if request.params.prompt_logprobs:
            language, no_speech = hear(request)
            top = [END, text.tokenizer.token_id(f"<|{language}|>")]
            return Delta(0, prompt_logprobs=[scored(math.log(no_speech or 1e-9), top_ids=top)])
        transcription.asked.append(request)
        parts, ids = say(request, len(request.encoder_input.data) / RATE), []
        for part in filter(lambda part: part is not None, parts):
            is_text = isinstance(part, str)
            ids += (
                text.tokenizer.encode(part, False)
                if is_text
                else [FIRST_TIMESTAMP + int(part * 50)]
            )
        reason = "length" if None in parts else "stop"
        ids += [END] * (reason == "stop")
        return Delta(0, "", ids, [scored(-0.7)] * len(ids), finish_reason=reason)

    while not transcription.is_done:
        while transcription.wants_audio:
            transcription.read()
        running += transcription.take_passes()
        transcription.most_at_once = max(transcription.most_at_once, len(running))
        job = running.pop(0 if order > 0 else -1)
        transcription.finish(job, [reply(choice.request) for choice in job.choices])
    return transcription


def test_pieces_run_side_by_side_and_their_order_does_not_matter(text):
    def say(request, seconds):
        return [0, f"piece {request.params.seed}", seconds]

    samples = talk(500)[0]
    forwards, backwards = (run(text, samples, say, order=order) for order in (1, -1))
    assert forwards.segments == backwards.segments
    assert forwards.most_at_once == PIECES_IN_FLIGHT < len(forwards.segments)
    assert len(set(forwards.text.split())) == len(forwards.segments) + 1
    times = [time for segment in forwards.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert forwards.duration == len(samples) / RATE


def test_a_piece_in_which_speech_is_skipped_is_halved(text):
    def say(request, seconds):
        return [0, " Some.", 5] if seconds > 20 else [0, " All.", seconds]

    done = run(text, talk(1, [0.3])[0], say)
    whole, first, second = (request.encoder_input.data for request in done.asked)
    assert done.text == "All. All."
    assert np.array_equal(np.concatenate([first, second]), whole)


def test_words_that_are_left_to_a_next_window_are_not_lost(text):
    def say(request, seconds):
        if request.prompt[-1] == FIRST_TIMESTAMP - 1:
            return [" All."]
        return [0, " Most.", seconds - 1.2, seconds - 1.2]

    done = run(text, talk(1, [0.0])[0], say)
    assert set(done.text.split()) == {"All."}
    assert 3 <= len(done.segments) < len(done.asked) / 2
    assert (done.segments[0].start, done.segments[-1].end) == pytest.approx(
        (0, done.duration), abs=0.1
    )


def test_a_loop_is_sampled_again_and_at_last_cut_off(text):
    samples, loop = clips()[1].samples, [0, " So it" + " goes on" * 50, None]
    mended = run(
        text, samples, lambda r, _: [0, " Fine.", 2] if r.params.temperature > 0.3 else loop
    )
    assert [(s.text, s.temperature) for s in mended.segments] == [(" Fine.", 0.4)]
    stuck = run(text, samples, lambda *_: loop)
    assert [request.params.temperature for request in stuck.asked] == [0, 0.2, 0.4, 0.6, 0.8, 1]
    assert stuck.text == "So it goes on"
    assert [r.params.seed for r in mended.asked] == [r.params.seed for r in stuck.asked[:3]]


def test_a_speaker_may_repeat_a_word(text):
    done = run(text, clips()[0].samples, lambda *_: [0, " no," * 20, 7])
    assert done.segments[0].compression_ratio > 2.4
    assert done.text.count("no") == 20


def test_the_first_piece_that_is_speech_decides_the_language(text):
    heard = iter([("nn", 0.7), ("de", 0.1), *[("fr", 0.1)] * 9])
    done = run(text, talk(70)[0], lambda _, s: [0, " Ja.", s], lambda _: next(heard))
    names = [text.tokenizer.token_name(request.prompt[1]) for request in done.asked]
    assert names[0] == "<|nn|>"
    assert names[1:] == ["<|de|>"] * len(done.segments)  # and the first one's words are dropped
    assert done.language == "de"


def test_the_prompt_has_the_end_of_the_text_and_no_special_token(text):
    how = {"prompt": "word " * 500 + "<|translate|> Dashwood", "language": "de-AT"}
    (request,) = run(text, clips()[1].samples, lambda *_: [" a"], **how).asked
    prompt = text.tokenizer.decode(request.prompt.tolist())
    assert len(request.prompt) == 224 + 3
    assert prompt.startswith("<|startofprev|> word")
    assert prompt.endswith(" Dashwood<|startoftranscript|><|de|><|transcribe|>")
    assert "<|translate|>" not in prompt


def test_checkpoints_for_one_language(tmp_path):
    def changed(name, **keys):
        ignored = shutil.ignore_patterns("*.safetensors")
        folder = shutil.copytree(ModelFiles(WHISPER).folder, tmp_path / name, ignore=ignored)
        path = folder / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))
        return TextModel(ModelFiles(str(folder)))

    def prompt(text, **params):
        (request,) = run(text, clips()[1].samples, lambda *_: [" a"], **params).asked
        return text.tokenizer.decode(request.prompt.tolist())

    english, hindi = changed("en", is_multilingual=False), changed("hi", language="hindi")
    assert prompt(english) == prompt(english, language="English") == "<|startoftranscript|>"
    assert "<|hi|>" in prompt(hindi)
    assert "<|en|>" in prompt(hindi, language="auto")
    with pytest.raises(InvalidRequest, match="language: this model knows only English"):
        prompt(english, language="de")
    with pytest.raises(InvalidRequest, match="cannot translate"):
        english.speech.transcription(b"", TranscriptionParams(), 448, translates=True)


def test_subtitles():
    segment = Segment(4, 0, 59.9996, 3723.5, " a <b>\n\n--> c", [], 0, 0, 0, 0)
    assert cue(segment, "srt") == "5\n00:01:00,000 --> 01:02:03,500\na <b> -> c\n\n"
    assert cue(segment, "vtt") == "00:01:00.000 --> 01:02:03.500\na &lt;b&gt; --&gt; c\n\n"
