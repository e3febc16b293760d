"""Unmodified agents and SDKs, from their makers' packages, against a scripted model."""

import pytest

from tests.agents.clients import CLIENTS, PROGRAMS, claude_code, codex
from tests.agents.model import NAME, call, shared_tokens
from tests.docs.markdown import RECIPES
from tests.families.checkpoints import picture

pytestmark = pytest.mark.agents

ASK, FOLLOW_UP, ASK_ANEW = "What does note.txt say?", "Is that all?", "Who keeps these notes?"
ANSWER, LAST_ANSWER = "It holds one code.", "Nothing else is in it."
MCP_SERVER = f"""
[mcp_servers.notes]
command = "python"
args = ["{PROGRAMS}/mcp_server.py", "note.txt"]
"""


@pytest.mark.parametrize("name", CLIENTS)
def test_a_tool_call_a_second_turn_and_a_new_conversation(
    name, model, sandbox, note, record_property
):
    client = CLIENTS[name]
    model.say(client.reading, ANSWER, LAST_ANSWER, cue=f'"{client.tool}"')
    printed = client.converse(sandbox, ASK, FOLLOW_UP)
    assert ANSWER in printed
    assert LAST_ANSWER in printed
    asked, with_result, second_turn = model.prompts
    assert note not in asked
    assert note in with_result
    assert second_turn.startswith(with_result + ANSWER)
    assert FOLLOW_UP in second_turn

    client.converse(sandbox, ASK_ANEW)
    *_, last, new = model.prompt_ids
    assert ASK_ANEW in model.prompts[-1]
    assert ASK not in model.prompts[-1]
    shared = shared_tokens(last, new)
    figures = f"{shared:,} of {len(new):,} tokens, {shared / len(new):.1%}"
    record_property("shared prefix", f"{name}: a new conversation shares {figures}")
    assert shared >= 0.95 * len(new)


def test_codex_applies_a_patch_with_its_custom_tool(model, sandbox):
    patch = '*** Begin Patch\n*** Add File: new.txt\n+Say "é\\n"\n*** End Patch\n'
    model.say(call("apply_patch", input=patch), ANSWER, cue='"apply_patch"')
    assert ANSWER in codex(sandbox, ASK, flags=["--model=gpt-5.5", "--sandbox=workspace-write"])
    assert (sandbox.folder / "new.txt").read_text() == 'Say "é\\n"\n'
    assert "A new.txt" in model.prompts[1]


def test_codex_calls_an_mcp_tool_in_its_namespace(model, sandbox, note):
    model.say(call("mcp__notes__read_note"), ANSWER, cue='"mcp__notes__read_note"')
    assert ANSWER in codex(sandbox, ASK, flags=["--model", NAME], config=MCP_SERVER)
    assert [note in prompt for prompt in model.prompts] == [False, True]


def test_codex_searches_for_an_mcp_tool_and_calls_it(model, sandbox, note):
    calls = call("tool_search", query="read note"), call("mcp__notes__read_note")
    model.say(*calls, ANSWER, cue='"tool_search"')
    assert ANSWER in codex(sandbox, ASK, flags=["--model=gpt-5.5"], config=MCP_SERVER)
    assert ["read_note" in prompt for prompt in model.prompts] == [False, True, True]
    assert note in model.prompts[2]


def test_claude_code_loads_a_deferred_tool_and_keeps_its_prefix(model, sandbox):
    model.say(call("ToolSearch", query="select:NotebookEdit"), ANSWER, cue='"Bash"')
    assert ANSWER in claude_code(sandbox, ASK)
    before, after = model.prompts
    assert after.startswith(before)
    assert "notebook_path" not in before
    assert "notebook_path" in after


@pytest.mark.parametrize(
    ("name", "tool", "parameter"),
    [("codex-our-name", "view_image", "path"), ("claude-code", "Read", "file_path")],
)
def test_an_image_in_a_result_does_not_end_the_conversation(name, tool, parameter, model, sandbox):
    picture().save(path := sandbox.folder / "cat.png")
    model.say(call(tool, **{parameter: str(path)}), ANSWER, LAST_ANSWER, cue=f'"{tool}"')
    assert LAST_ANSWER in CLIENTS[name].converse(sandbox, ASK, FOLLOW_UP)
    before, after, _ = model.prompts
    assert "this model cannot read it" in after.removeprefix(before)


@pytest.mark.parametrize(
    ("section", "name", "file"),
    [
        ("codex", "codex-our-name", "~/.codex/config.toml"),
        ("claude-code", "claude-code", None),
        ("opencode", "opencode", "~/.config/opencode/opencode.json"),
        ("ai-sdk", "ai-sdk-responses", "agent.mjs"),
        ("openai-agents-sdk", "openai-agents-client", "agent.py"),
    ],
)
def test_the_manuals_recipe(section, name, file, model, sandbox, note):
    *files, commands = RECIPES[section]
    for block in files:
        sandbox.write(file, block.text)
    (sandbox.folder / "node_modules").symlink_to(PROGRAMS.with_name("node_modules"))
    model.say(CLIENTS[name].reading, ANSWER, cue=f'"{CLIENTS[name].tool}"')
    assert ANSWER in sandbox.run("bash", "-ec", commands.text)
    assert note in model.prompts[1]
