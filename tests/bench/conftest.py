import argparse
import json
import shlex
from contextlib import ExitStack

import pytest

from llm_gateway.bench.cli import COMMANDS
from llm_proto.cli import flags
from tests.bench.scripted import ScriptedServer


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """Each run begins with one, which takes most of a test's time in a process that has torch."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.fixture
def serve(tiny):
    with ExitStack() as stack:
        yield lambda **script: stack.enter_context(ScriptedServer(tiny(), **script))


@pytest.fixture
def bench(tmp_path):
    """Runs `gateway bench` in this process, on small requests, and gives the JSON that it saved."""
    _, run, groups = COMMANDS[0]
    parser, path = argparse.ArgumentParser(), tmp_path / "results.json"
    flags.add_flags(parser, groups)

    def command(url, options=""):
        usual = [f"--base-url={url}", f"--result-filename={path}"]
        usual += ["--random-input-len=24", "--random-output-len=4"]
        args = parser.parse_args([*usual, *shlex.split(options)])
        run(flags.read_values(args, list(groups.values())))
        return json.loads(path.read_text(), parse_constant=pytest.fail)

    return command
