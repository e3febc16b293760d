import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.agents.clients import PROGRAMS
from tests.agents.model import ScriptedModel
from tests.agents.sandbox import INSTALLED, Sandbox, assert_no_network
from tests.servers import program


@pytest.fixture(scope="module")
def gateway_flags():
    return []


@pytest.fixture(scope="module")
def model(gateway_flags):
    """The model that real agents find on port 8000 of this network namespace."""
    assert_no_network()
    subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
    # Node looks for packages in the folders above a program.
    shutil.copytree(Path(__file__).with_name("programs"), PROGRAMS, dirs_exist_ok=True)
    model = ScriptedModel()
    with model.served("--port=8000", *gateway_flags) as gateway:
        yield model
        assert "Traceback" not in gateway.log


@pytest.fixture
def sandbox(model, tmp_path):
    # Codex does not install its helpers in a home under /tmp.
    with tempfile.TemporaryDirectory(dir=INSTALLED) as home:
        yield Sandbox(Path(home), tmp_path)


@pytest.fixture
def note(sandbox):
    """The text of note.txt, which only a tool that really ran can bring into a prompt."""
    (sandbox.folder / "note.txt").write_text(text := secrets.token_hex(8))
    return text


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if shared := dict(report.user_properties).get("shared prefix"):
            terminalreporter.write_line(shared)
