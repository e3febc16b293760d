"""Conversations reach every kind of chat template whole, and permissive ones unchanged."""

import pytest
import transformers

from llm_proto import InvalidRequest
from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel, Toolbox
from tests.models import TEMPLATE

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {}}}]
CALL = {"id": "a" * 9, "type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
ORDERS = ["uctt", "uctu", "ucu", "uu", "au", "sau", "uaau", "uact", "su", "ssu", "suasu", "s"]

_RAISE = "{{ raise_exception('alternate') }}"
_TURN = "<{{ m.role }}>{{ m.content }}"
_AFTER_SYSTEM = (
    "{% set has = messages[0].role == 'system' %}{{ messages[0].content if has }}"
    "{% set rest = messages[has | int :] %}"
)
ALTERNATES = (
    "{% for m in rest %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    + f"{_RAISE}{{% endif %}}{_TURN}{{% endfor %}}"
)
STRICT = {
    "alternates after a system message": _AFTER_SYSTEM + ALTERNATES,
    "alternates with no system role": "{% set rest = messages %}" + ALTERNATES,
    "alternates, not counting calls and results": (
        _AFTER_SYSTEM + "{{ tools }}{% set n = namespace(i=0) %}{% for m in rest %}"
        "{% if m.role != 'tool' and not m.tool_calls %}"
        "{% if m.role != ['user', 'assistant'][n.i % 2] %}" + _RAISE + "{% endif %}"
        "{% set n.i = n.i + 1 %}{% endif %}" + _TURN + "{{ m.tool_calls }}{% endfor %}"
    ),
    "drops system messages": "{% for m in messages if m.role != 'system' %}"
    + f"{_TURN}{{% endfor %}}",
    "drops later system messages": _AFTER_SYSTEM
    + "{% for m in rest if m.role != 'system' %}"
    + f"{_TURN}{{% endfor %}}",
}


def conversation(order):
    more = {"c": {"tool_calls": [CALL]}, "t": {"tool_call_id": CALL["id"]}}
    return [
        {"role": ROLES[letter], "content": f"[{i}]", **more.get(letter, {})}
        for i, letter in enumerate(order)
    ]


@pytest.mark.parametrize("kind", STRICT)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_every_turn_is_kept_in_its_order(tiny, kind, tools):
    model = TextModel(ModelFiles(str(tiny())), STRICT[kind])
    for order in ORDERS:
        prompt = model.render_chat(conversation(order), tools=Toolbox.parse(tools))
        places = [prompt.index(f"[{i}]") for i in range(len(order))]
        assert places == sorted(places), order
        assert prompt.count(": 1}") == order.count("c"), order


def test_neighbours_are_joined_and_gaps_are_filled(tiny):
    model = TextModel(ModelFiles(str(tiny())), STRICT["alternates with no system role"])
    assert model.render_chat(conversation("suu")) == "<user>[0]\n\n[1]\n\n[2]"
    assert model.render_chat(conversation("au")) == "<user><assistant>[0]<user>[1]"
    prefilled = model.render_chat(conversation("uaa"), False, continue_final_message=True)
    assert prefilled == "<user>[0]<assistant>[1]\n\n[2]"


def test_a_permissive_template_renders_as_in_transformers(tiny):
    model = TextModel(ModelFiles(str(tiny())))
    theirs = transformers.AutoTokenizer.from_pretrained(tiny())
    for order in (order for order in ORDERS if "c" not in order):
        messages = conversation(order)
        expected = theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert model.render_chat(messages) == expected


def test_any_other_refusal_is_passed_on(tiny):
    model = TextModel(ModelFiles(str(tiny())), "{{ raise_exception('never') }}")
    with pytest.raises(InvalidRequest, match="refused them: never"):
        model.render_chat(conversation("suu"))


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_has_the_names_that_transformers_gives_it(tiny, name):
    template = "{{ messages[1].thinking }}|{{ messages[1].reasoning_content }}"
    messages = conversation("uau")
    messages[1][name] = "Hm"
    assert TextModel(ModelFiles(str(tiny())), template).render_chat(messages) == "Hm|Hm"


@pytest.mark.parametrize("in_files", [True, False])
def test_tools_choose_the_tool_use_template(edited, in_files):
    folder, own = edited(), "{{ tools[0].function.name }} in <tool_call>" + TEMPLATE
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    theirs.chat_template = {"default": TEMPLATE, "tool_use": own}
    theirs.save_pretrained(folder, save_jinja_files=in_files)
    assert (folder / "additional_chat_templates").exists() == in_files
    model, messages = TextModel(ModelFiles(str(folder))), conversation("su")
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(
            messages, tools, tokenize=False, add_generation_prompt=True
        )
        assert model.render_chat(messages, tools=Toolbox.parse(tools)) == expected
        assert expected.startswith("add in") == bool(tools)
