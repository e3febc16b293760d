"""A tool-call format is its parser and its registration, whatever its syntax."""

import json
import shutil
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest

from llm_proto import SamplingParams, StructuredOutputsParams
from llm_proto.hub.model_files import ModelFiles
from llm_proto.step import Finish, Step
from llm_text import Delta, TextModel, Toolbox
from llm_text.tool_parsers.registry import TOOL_PARSERS, ToolParserChoice
from tests.engine.grammars import Grammar
from tests.models import save_tokenizer
from tests.text.added_formats import CHANNELS, XML
from tests.text.test_replies import parse

PROPERTIES = {"code": {"type": "string"}, "count": {"type": "integer"}}
TOOLS = [{"function": {"name": "run", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = {"code": '12 "a"\n', "count": 12}
CALL = XML.write([("run", ARGUMENTS)])
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
XML_TEMPLATE = "{# <tool_call><function=f><parameter=k> #}" + TURNS
CHANNEL_TEMPLATE = "{# <|channel|> #}" + TURNS


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TOOL_PARSERS, "xml", "tests.text.added_formats:XML")
    monkeypatch.setitem(TOOL_PARSERS, "channels", "tests.text.added_formats:CHANNELS")


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    """The markers are special tokens, which a decoder hides unless a format names them."""
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("formats") / "model")
    save_tokenizer(folder, marks=[*XML.markers, *CHANNELS.markers])
    return ModelFiles(str(folder))


def lower(model, tools, **params):
    form = model.reply_form("", tools)
    return model.lower([model.encode("x")], SamplingParams(**params), form=form)[0]


def stream(model, tools, output, **params):
    choice, ids = lower(model, tools, **params), model.encode(output, False)
    assert model.tokenizer.special_ids.intersection(ids.tolist())
    finishes = np.uint8([0] * len(ids) + [Finish.STOP])
    ids = np.append(ids, np.int32(model.eos_token_ids[0]))
    tokens = Step(np.ones(len(ids), np.uint64), ids, finishes, np.zeros_like(ids))
    return [choice.feed(token) for token in tokens if not choice.finished]


def merged(deltas):
    whole = Delta(0)
    for delta in deltas:
        whole.merge(delta)
    return whole


def allows(choice, text):
    return Grammar(choice.request.grammar).accepts(text)


def test_it_is_detected_although_it_shares_a_marker_with_hermes(files):
    assert TextModel(files, XML_TEMPLATE).reply_form("", Toolbox()).calls is XML
    assert TextModel(files, TURNS, call_format="xml").reply_form("", Toolbox()).calls is XML
    assert TextModel(files, "<tool_call><function=").reply_form("", Toolbox()).calls is not XML


def test_prompts_show_calls_in_it(files):
    call = {"function": {"name": "run", "arguments": json.dumps(ARGUMENTS)}}
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}]
    prompt = TextModel(files, XML_TEMPLATE).render_chat(messages, tools=Toolbox.parse(TOOLS))
    assert "<function=FUNCTION_NAME><parameter=PARAMETER>VALUE" in prompt
    assert prompt.endswith(f"<assistant>{CALL}")


def test_its_calls_are_streamed_as_json_with_the_schemas_types(files):
    model, tools = TextModel(files, XML_TEMPLATE), Toolbox.parse(TOOLS)
    deltas = stream(model, tools, f"Well.\n{CALL}{CALL}")
    whole = merged(deltas)
    assert (whole.text, whole.finish_reason) == ("Well.", "tool_calls")
    assert [(c.name, json.loads(c.arguments)) for c in whole.calls] == [("run", ARGUMENTS)] * 2
    assert sum(bool(delta.calls) for delta in deltas) > 10
    assert merged(stream(model, tools, CALL, stop="count")).finish_reason == "length"


def test_it_parses_the_same_wherever_the_output_is_split():
    text = f"<think>Hm.</think> <tool_call><function=other> {CALL}"
    expected = ("Hm.", "<tool_call><function=other>", [("run", json.dumps(ARGUMENTS))])
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]], "xml", tools=TOOLS) == expected


def test_its_grammar_constrains_required_and_strict_calls(files):
    model = TextModel(files, XML_TEMPLATE)
    required = lower(model, Toolbox.parse(TOOLS, "required"))
    strict = lower(model, Toolbox.parse([{"function": TOOLS[0]["function"] | {"strict": True}}]))
    for text, expected in [
        (CALL + CALL, (True, True)),
        (f"Well. {CALL}", (False, True)),
        (CALL.replace(">12<", ">twelve<"), (False, False)),
        ('<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>', (False, False)),
    ]:
        assert (allows(required, text), allows(strict, text)) == expected, text


def test_a_format_may_wrap_reasoning_and_text_too(files):
    model = TextModel(files, CHANNEL_TEMPLATE)
    thought = "<|channel|>analysis<|message|>Hm.<|end|>"
    answer = "<|channel|>final<|message|>Yes<|end|>"
    whole = merged(stream(model, Toolbox(), thought + answer))
    assert (whole.reasoning, whole.text, whole.finish_reason) == ("Hm.", "Yes", "stop")
    output = thought + CHANNELS.write([("run", ARGUMENTS)])
    (call,) = merged(stream(model, Toolbox.parse(TOOLS), output)).calls
    assert (call.name, json.loads(call.arguments)) == ("run", ARGUMENTS)
    choice = lower(model, Toolbox(), structured_outputs=StructuredOutputsParams(choice=["Yes"]))
    texts = thought + answer, answer.replace("Yes", "No"), "Yes"
    assert [allows(choice, text) for text in texts] == [True, False, False]


def test_the_flags_choices_come_from_the_registry_and_load_no_parser():
    assert {*get_args(ToolParserChoice), "xml", "channels"} == {"auto", *TOOL_PARSERS}
    code = "import sys, llm_text.tool_parsers.registry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name for name in loaded if name.startswith("llm_")}
    assert ours == {"llm_text", "llm_text.tool_parsers", "llm_text.tool_parsers.registry"}
