"""Runs `gateway serve` on a config file, for as long as a trial needs it."""

import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from llm_gateway.transport.access import KEY_VARIABLES
from llm_proto.errors import SetupError

_HOST = "127.0.0.1"
_CLOSING_SECONDS = 10


@contextmanager
def serving(config: str) -> Iterator[str]:
    """Start a server, and give its URL once it is ready. Its worker cannot outlive it."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "config.yaml"), Path(folder, "log")
        path.write_text(config, encoding="utf-8")
        options = f"--config={path}", f"--host={_HOST}", f"--port={port}", "--grpc-port=0"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "llm_gateway", "serve", *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={name: v for name, v in os.environ.items() if name not in KEY_VARIABLES},
            )
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    said = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    cause = said.removeprefix("gateway: ") or f"Status {process.returncode}."
                    raise SetupError(f"The server did not start. {cause}")
                time.sleep(0.1)
            yield f"http://{_HOST}:{port}"
        finally:
            try:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_CLOSING_SECONDS)
            finally:  # even after a second Ctrl-C
                process.kill()
                process.wait()


def _is_healthy(port: int) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(_HOST, port, timeout=5)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
