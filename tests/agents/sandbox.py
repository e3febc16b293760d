"""Where a real agent runs: an empty home, a clean environment, and no network but loopback."""

import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.servers import PATIENCE

INSTALLED = Path(__file__).resolve().parents[2] / "build/agents"
# An agent may leave a daemon behind. In a PID namespace, all of them end with the command.
_OWN_PROCESSES = "--pid", "--fork", "--kill-child", "--mount-proc"


def assert_no_network():
    names = [name for _, name in socket.if_nameindex()]
    assert names == ["lo"], "Agents run only in a network namespace: use `make test-agents`."


@dataclass(frozen=True)
class Sandbox:
    home: Path
    folder: Path

    def run(self, *command, **variables):
        """What the command prints. It must succeed."""
        assert_no_network()
        node = Path(shutil.which("node")).parent
        path = INSTALLED / "node_modules/.bin", INSTALLED / "python/bin", node, os.defpath
        ran = subprocess.run(
            [shutil.which("unshare"), *_OWN_PROCESSES, *command],
            cwd=self.folder,
            env={"HOME": str(self.home), "PATH": os.pathsep.join(map(str, path))} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        print(ran.stdout, ran.stderr)  # pytest shows it for a failure
        assert ran.returncode == 0
        return ran.stdout

    def write(self, name, text):
        """Writes a file in the folder, or in the home if its name starts with `~/`."""
        path = self.home / name[2:] if name.startswith("~/") else self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
