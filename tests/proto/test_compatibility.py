import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("uint32 running = 2;", "", "Heartbeat.running = 2"),
        ("uint32 running = 2;", "uint32 running = 99;", "Heartbeat.running = 2"),
        ("uint32 running = 2;", "uint32 active = 2;", "Heartbeat.running = 2"),
        ("uint32 running = 2;", "sint32 running = 2;", "Heartbeat.running = 2"),
        ("optional double ttft", "double ttft", "Submit.ttft"),
        ("returns (stream ", "returns (", "Worker.Connect"),
        ("uint32 running = 2;", "uint32 running = 2; bool new = 99;", None),
    ],
)
def test_only_additions_can_be_recorded(tmp_path, old, new, breaks):
    shutil.copytree(ROOT / "proto/llm", tmp_path / "llm")
    shutil.copy(ROOT / "proto/released.txt", tmp_path)
    path = tmp_path / "llm/worker/v1/worker.proto"
    path.write_text(path.read_text().replace(old, new))
    command = [sys.executable, ROOT / "tools/check_proto.py", tmp_path, "--record"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == bool(breaks)
    if breaks:
        assert breaks in result.stderr
    else:
        assert "Heartbeat.new = 99: bool" in (tmp_path / "released.txt").read_text()
