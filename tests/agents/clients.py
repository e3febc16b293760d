"""The real agents, each told only the server's address, a key, and not to wait for a person."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tests.agents.model import NAME, call
from tests.agents.sandbox import INSTALLED

URL = "http://127.0.0.1:8000"
PROGRAMS = INSTALLED / "programs"
CODEX_CONFIG = f"""
model_provider = "throughline"

[model_providers.throughline]
name = "Throughline"
base_url = "{URL}/v1"
"""


def codex(sandbox, *questions, flags=(), config=""):
    sandbox.write("~/.codex/config.toml", CODEX_CONFIG + config)
    command = "codex", "exec", "--skip-git-repo-check", *flags
    return _each_turn(partial(sandbox.run, *command), questions, "resume", "--last")


def claude_code(sandbox, *questions, flags=()):
    variables = {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": "unused"}
    run = partial(sandbox.run, "claude", *flags, "--print", **variables)
    return _each_turn(run, questions, "--continue")


def opencode(sandbox, *questions):
    provider = {"options": {"baseURL": f"{URL}/v1"}, "models": {NAME: {}}}
    config = {"model": f"throughline/{NAME}", "provider": {"throughline": provider}}
    sandbox.write("~/.config/opencode/opencode.json", json.dumps(config))
    return _each_turn(partial(sandbox.run, "opencode", "run"), questions, "--continue")


def ai_sdk(provider, sandbox, *questions):
    return sandbox.run("node", PROGRAMS / "ai_sdk.mjs", provider, *questions)


def openai_agents(history, sandbox, *questions):
    variables = {"OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_API_KEY": "unused"}
    return sandbox.run("python", PROGRAMS / "openai_agents.py", history, *questions, **variables)


def _each_turn(run, questions, *resume):
    first, *others = questions
    return run(first) + "".join(run(*resume, question) for question in others)


@dataclass(frozen=True)
class Client:
    converse: Callable[..., str]  # from a sandbox and the user's turns, to what it prints
    tool: str
    arguments: dict[str, str]  # with which that tool reads note.txt

    @property
    def reading(self):
        return call(self.tool, **self.arguments)


_CAT = {"command": "cat note.txt", "description": "Shows the note"}
_CODEX_SCRIPT = 'text(await tools.exec_command({cmd: "cat note.txt"}))'
_READ_FILE = "read_file", {"path": "note.txt"}
CLIENTS = {
    # Under its default model's name, Codex offers one custom tool, whose input is JavaScript.
    "codex": Client(codex, "exec", {"input": _CODEX_SCRIPT}),
    "codex-our-name": Client(
        partial(codex, flags=["--model", NAME]), "exec_command", {"cmd": "cat note.txt"}
    ),
    "claude-code": Client(claude_code, "Bash", _CAT),
    "claude-code-our-name": Client(partial(claude_code, flags=["--model", NAME]), "Bash", _CAT),
    "opencode": Client(opencode, "bash", _CAT),
    **{
        f"ai-sdk-{provider}": Client(partial(ai_sdk, provider), *_READ_FILE)
        for provider in ("responses", "chat", "messages", "compatible")
    },
    **{
        f"openai-agents-{history}": Client(partial(openai_agents, history), *_READ_FILE)
        for history in ("client", "previous_response", "conversation")
    },
}
