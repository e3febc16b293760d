"""Chat with DeepSeek V3.2, which is published with no template."""

import json

import pytest

from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel, Toolbox
from tests.models import TEMPLATE, save_tokenizer

BAR = "\N{FULLWIDTH VERTICAL LINE}"
CALL = {"id": "a", "function": {"name": "f", "arguments": '{"city": "Oslo", "days": [1]}'}}
TURNS = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1", "reasoning_content": "old"},
    {"role": "user", "content": "Q2"},
    {"role": "assistant", "reasoning_content": "new", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "R"},
]
PROMPT = (
    "S<|User|>Q1<|Assistant|></think>A1<eos><|User|>Q2<|Assistant|>{}</think>\n\n"
    '<|DSML|function_calls>\n<|DSML|invoke name="f">\n'
    '<|DSML|parameter name="city" string="true">Oslo</|DSML|parameter>\n'
    '<|DSML|parameter name="days" string="false">[1]</|DSML|parameter>\n'
    "</|DSML|invoke>\n</|DSML|function_calls><eos>"
    "\n\n<function_results>\n<result>R</result>\n</function_results>\n\n{}"
).replace("|", BAR)


def model_with(folder, template):
    save_tokenizer(folder, template)
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v32"}))
    return TextModel(ModelFiles(str(folder)))


@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
def test_turns_reasoning_calls_and_results(tmp_path, switch):
    model = model_with(tmp_path, None)
    assert (model.tool_format.name, model.tool_format.warning) == ("deepseek_v32", None)
    assert model.render_chat(TURNS) == PROMPT.format("", "</think>")
    thinking = model.render_chat(TURNS, options={switch: True})
    assert thinking == PROMPT.format("<think>new", "<think>")
    assert model.reply_form(thinking, Toolbox()).thinking == "begun"


def test_tools_and_a_late_system_message_reach_the_prompt(tmp_path):
    tools = Toolbox.parse([{"function": {"name": "forecast"}}])
    late = {"role": "system", "content": "late"}
    prompt = model_with(tmp_path, None).render_chat([*TURNS[1:3], late, TURNS[3]], tools=tools)
    assert all(part in prompt for part in ("forecast", f"DSML{BAR}invoke", "late"))
    assert prompt.endswith(f"Q2<{BAR}Assistant{BAR}></think>")


def test_a_checkpoints_own_template_wins(tmp_path):
    assert model_with(tmp_path, TEMPLATE).template == TEMPLATE
