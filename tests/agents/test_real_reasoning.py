"""Real agents against Qwen3.5's template, which has reasoning, and calls written as XML."""

from importlib.metadata import distribution

import pytest

from tests.agents.clients import CLIENTS

pytestmark = pytest.mark.agents


@pytest.fixture(scope="module")
def gateway_flags():
    template = distribution("trl").locate_file("trl/chat_templates/qwen3_5_think.jinja")
    return ["--chat-template", template]


@pytest.mark.parametrize("name", ["codex", "claude-code", "opencode", "ai-sdk-responses"])
def test_reasoning_text_and_a_call_come_back_as_they_were_written(name, model, sandbox, note):
    """Otherwise the model loses its plan in mid-task, and the cache loses the reply."""
    client = CLIENTS[name]
    values = [
        f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in client.arguments.items()
    ]
    call = f"<tool_call>\n<function={client.tool}>\n{''.join(values)}</function>\n</tool_call>"
    reply = f"I should read it.\n</think>\n\nOne moment.\n\n{call}"
    model.say(reply, "It is short.\n</think>\n\nIt holds one code.", cue=f'"{client.tool}"')
    assert "It holds one code." in client.converse(sandbox, "What does note.txt say?")
    asked, with_result = model.prompts
    assert with_result.startswith(asked + reply)
    assert note in with_result
