"""The conversations of test_real.py, with stand-ins for the clients, so that CI can run them."""

import pytest

from tests.agents import shapes
from tests.agents.model import call, shared_tokens

READ, READ_CUSTOM = call("read", path="a.txt"), call("read", input='open "a.txt"\n')
ARGUMENTS = '{"path": "a.txt"}'
PICTURE = "iVBORw0KGgo="  # only the signature of a PNG file, since nothing may decode it
# For each client: what the model writes, and fields of the call that the client must get.
CALLS = {
    shapes.Codex: (
        call("mcp__notes__read", path="a.txt"),
        {"namespace": "mcp__notes", "name": "read", "arguments": ARGUMENTS},
    ),
    shapes.CodexWithPatches: (READ_CUSTOM, {"type": "custom_tool_call", "input": 'open "a.txt"\n'}),
    shapes.CodexByDefault: (READ_CUSTOM, {"namespace": "functions", "input": 'open "a.txt"\n'}),
    shapes.ClaudeCode: (READ, {"name": "read", "input": {"path": "a.txt"}}),
    shapes.OpenCode: (READ, {"function": {"name": "read", "arguments": ARGUMENTS}}),
    shapes.AiSdk: (READ, {"name": "read", "arguments": ARGUMENTS}),
    shapes.OpenAiAgents: (READ, {"name": "read", "arguments": ARGUMENTS}),
}


@pytest.mark.parametrize("shape", CALLS)
def test_a_tool_call_a_second_turn_and_a_new_conversation(shape, scripted):
    written, fields = CALLS[shape]
    client = shape(gateway := scripted(written))
    assert client.ask("What is in it?") == ""
    assert client.call.items() >= fields.items()
    asked = gateway.prompt()

    scripted("A number.")
    assert client.give("7041") == "A number."
    with_result = gateway.prompt()
    assert with_result.startswith(asked + written)
    assert "7041" in with_result

    scripted("No.")
    assert client.ask("More?") == "No."
    assert gateway.prompt().startswith(with_result + "A number.")

    shape(gateway).ask("Who wrote it?")
    last, new = (request.prompt.tolist() for request in gateway.requests)
    assert shared_tokens(last, new) >= 0.95 * len(new)


def test_codex_calls_a_tool_that_its_search_has_found(scripted):
    client = shapes.CodexWithPatches(gateway := scripted(call("tool_search", query="old notes")))
    client.ask("Put it away.")
    assert client.call["type"] == "tool_search_call"
    assert client.call["arguments"] == {"query": "old notes"}
    before = gateway.prompt()

    scripted(call("mcp__notes__archive", path="a.txt"))
    client.give_tools(
        shapes.namespace("mcp__notes", shapes.function("archive", defer_loading=True))
    )
    assert (client.call["namespace"], client.call["name"]) == ("mcp__notes", "archive")
    assert gateway.prompt().startswith(before)
    assert "mcp__notes__archive" in gateway.prompt()


def test_claude_code_calls_a_tool_that_a_result_refers_to(scripted):
    client = shapes.ClaudeCode(gateway := scripted(READ))
    client.ask("Put it away.")
    assert "archive" not in (before := gateway.prompt())

    scripted(call("archive", path="a.txt"))
    client.give([{"type": "tool_reference", "tool_name": "archive"}])
    assert client.call["name"] == "archive"
    assert gateway.prompt().startswith(before)
    assert "archive" in gateway.prompt()


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        (shapes.Codex, {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}"}),
        (
            shapes.ClaudeCode,
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": PICTURE},
            },
        ),
    ],
)
def test_an_image_in_a_result_becomes_a_note(shape, image, scripted):
    client = shape(gateway := scripted(CALLS[shape][0]))
    client.ask("What is in it?")
    scripted("I cannot see it.")
    assert client.give([image]) == "I cannot see it."
    assert "this model cannot read it" in gateway.prompt()
