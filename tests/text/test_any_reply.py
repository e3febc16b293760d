"""Whatever a model writes, and however it is cut into tokens."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_proto import SamplingParams
from llm_proto.hub.model_files import ModelFiles
from llm_proto.step import Finish, Step
from llm_text import Delta, ReplyForm, TextModel, Toolbox
from llm_text.stops import StopMatcher
from llm_text.tool_parsers.registry import TOOL_PARSERS, load_tool_parser
from tests.effort import seeded
from tests.text.test_replies import TOOLS, parse

SYNTAX = [
    *(marker for name in TOOL_PARSERS for marker in load_tool_parser(name).start_markers),
    *("</tool_call>", "<think>", "</think>", "[ARGS]", "<tool_", "</th", "add", "now"),
    *('{"name": "add"', '{"name": ', ', "arguments": ', '"parameters":', '"now"', '"\\ud800"'),
    *("<function=add>", "<parameter=a>", "</parameter>", "<arg_key>", "call:add{", "add(a=", "'"),
    *'{}[]",:;\\ \n',
]
replies = st.lists(st.sampled_from(SYNTAX) | st.text(max_size=3), max_size=16).map("".join)
cuts = st.lists(st.integers(0, 120), max_size=12)
formats = st.sampled_from([name for name in TOOL_PARSERS if name != "openai"])
json_formats = st.sampled_from(["hermes", "llama3_json", "mistral", "granite", "kimi_k2"])
values = st.recursive(
    st.none() | st.integers() | replies,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(replies, inner, max_size=2),
    max_leaves=3,
)
prose = st.text(st.characters(codec="utf-8", exclude_characters="<[{,;"), max_size=8).map(str.strip)


def pieces_of(text, cuts):
    ends = [0, *sorted(cuts), None]
    return [text[ends[i] : ends[i + 1]] for i in range(len(ends) - 1)]


@seeded(200)
@given(formats, st.booleans(), replies, cuts, st.sampled_from(["no", "maybe", "begun"]))
def test_a_reply_is_the_same_in_pieces_and_loses_nothing(format, marked, text, cuts, thinking):
    text = load_tool_parser(format).start_markers[0] * marked + text
    reasoning, shown, calls = whole = parse([text], format, thinking)
    assert parse(pieces_of(text, cuts), format, thinking) == whole
    json.dumps(whole, ensure_ascii=False).encode()
    if thinking == "no" and not calls:
        assert (reasoning, shown) == ("", text)
    elif not calls:
        if thinking == "begun" or text.lstrip().startswith("<think>"):
            thought, _, text = text.lstrip().removeprefix("<think>").partition("</think>")
            assert (reasoning, shown) == (thought.strip(), text.lstrip())
        else:
            assert (reasoning, shown) == ("", text)


@seeded(50)
@given(
    json_formats,
    prose,
    prose,
    st.lists(
        st.tuples(st.sampled_from(["add", "now"]), st.dictionaries(replies, values, max_size=2)),
        min_size=1,
        max_size=3,
    ),
    cuts,
)
def test_calls_are_read_as_they_were_written(format, thought, text, calls, cuts):
    text = "" if format == "llama3_json" else text
    reply = f"<think>{thought}</think>{text}{load_tool_parser(format).write(calls)}"
    reasoning, shown, found = parse(pieces_of(reply, cuts), format)
    assert (reasoning, shown) == (thought, text)
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


def up_to_a_stop(text, stops, include):
    for end in range(len(text) + 1):
        for stop in stops:
            if text[:end].endswith(stop):
                return text[: end if include else end - len(stop)], stop
    return text, None


@seeded(200)
@given(
    st.text("abé", max_size=20),
    st.lists(st.text("abé", min_size=1, max_size=5), max_size=3),
    st.booleans(),
    st.lists(st.integers(0, 20), max_size=12),
)
def test_text_ends_at_the_first_stop_and_only_its_possible_start_is_held(
    text, stops, include, cuts
):
    matcher, shown, stop = StopMatcher(stops, include), "", None
    for piece in pieces_of(text, cuts):
        if stop is None:
            safe, stop = matcher.feed(piece)
            shown += safe
            assert not matcher.held or any(s.startswith(matcher.held) for s in stops)
    assert (shown + matcher.held, stop) == up_to_a_stop(text, stops, include)


@pytest.fixture(scope="module")
def model(tiny):
    return TextModel(ModelFiles(str(tiny())))


@seeded(100)
@given(
    st.lists(replies.map(str.encode) | st.binary(max_size=3), max_size=4).map(b"".join),
    st.lists(st.sampled_from(["\ufffd", '"}', "é", "call>", "add"]), max_size=2),
    st.booleans(),
)
def test_any_bytes_decode_as_they_would_all_at_once(model, data, stops, with_tools):
    tools = Toolbox.parse(TOOLS, "auto" if with_tools else "none")
    form = ReplyForm("maybe", load_tool_parser("hermes"), tools)
    (choice,) = model.lower([model.encode("x")], SamplingParams(stop=stops), form=form)
    by_byte = {model.tokenizer.token_bytes(i)[0]: i for i in range(256)}
    ids = np.int32([by_byte[byte] for byte in b" " + data])
    finishes = np.uint8([0] * len(data) + [Finish.LENGTH])
    whole = Delta(0)
    for token in Step(np.ones(len(ids), np.uint64), ids, finishes, np.zeros_like(ids)):
        if not choice.finished:
            whole.merge(choice.feed(token))
    text, stop = up_to_a_stop(" " + data.decode(errors="replace"), stops, include=False)
    calls = [(call.name, call.arguments) for call in whole.calls]
    assert (whole.reasoning, whole.text, calls) == parse([text], is_cut=True, choice=tools.choice)
    assert whole.stop_reason == stop
