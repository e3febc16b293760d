import numpy as np
import pytest

from llm_proto import SamplingParams
from llm_proto.hub.model_files import ModelFiles
from llm_proto.step import Finish, Step
from llm_text import Delta, TextModel


@pytest.fixture(scope="module")
def decode(tiny):
    """Feeds a text's tokens, one for each byte, and returns the deltas."""
    model = TextModel(ModelFiles(str(tiny())))

    def run(text, finish=Finish.LENGTH, cut=None, **params):
        (choice,) = model.lower([model.encode("x")], SamplingParams(**params))
        ids, deltas = model.encode(text)[:cut], []
        finishes = np.uint8([0] * (len(ids) - 1) + [finish])
        for token in Step(np.ones(len(ids), np.uint64), ids, finishes, np.zeros_like(ids)):
            if not choice.finished:
                deltas.append(choice.feed(token))
        return deltas

    return run


def merged(deltas):
    whole = Delta(0)
    for delta in deltas:
        whole.merge(delta)
    return whole.text, whole.finish_reason, whole.stop_reason, len(whole.token_ids)


def test_a_character_is_held_until_it_is_whole(decode):
    assert [delta.text for delta in decode("a世b")] == ["a", "", "", "世", "b"]


def test_a_character_cut_by_the_limit_is_marked(decode):
    assert merged(decode("a世", cut=3)) == ("a\ufffd", "length", None, 3)


def test_a_stop_string_across_tokens_is_never_shown(decode):
    deltas = decode("aEN ENDb", stop="END")
    assert [delta.text for delta in deltas] == ["a", "", "", "EN ", "", "", ""]
    assert merged(deltas) == ("aEN ", "stop", "END", 7)


def test_held_text_is_released_at_the_end(decode):
    assert merged(decode("aEN", stop="END")) == ("aEN", "length", None, 3)


def test_a_stop_string_counts_only_after_min_tokens(decode):
    assert merged(decode("a.b.c", stop=".", min_tokens=2)) == ("a.b", "stop", ".", 4)


def test_stops_are_shown_on_request(decode):
    assert merged(decode("a.b", stop=".", include_stop_str_in_output=True))[0] == "a."
    assert merged(decode("ab", Finish.STOP, include_stop_str_in_output=True))[0] == "ab"
    assert merged(decode("ab", Finish.STOP))[0] == "a"


def test_special_tokens_are_shown_on_request(decode):
    assert merged(decode("a<eos>b"))[0] == "ab"
    assert merged(decode("a<eos>b", skip_special_tokens=False))[0] == "a<eos>b"


@pytest.mark.parametrize(
    ("stop", "params", "expected"),
    [
        ("<eos>", {}, ("a", "stop", "<eos>", 2)),
        ("a<eos>b", {}, ("", "stop", "a<eos>b", 3)),
        ("<eos>", {"include_stop_str_in_output": True}, ("a<eos>", "stop", "<eos>", 2)),
        ("<eos>c", {}, ("ab", "stop", "<eos>c", 5)),
        ("<eos>", {"min_tokens": 2}, ("ab", "stop", "<eos>", 4)),
        ("<eos>cd", {}, ("abc", "length", None, 5)),
        ("eos", {}, ("abc", "length", None, 5)),
    ],
)
def test_a_stop_string_may_have_a_special_token_that_is_not_shown(decode, stop, params, expected):
    assert merged(decode("a<eos>b<eos>c", stop=stop, **params)) == expected
