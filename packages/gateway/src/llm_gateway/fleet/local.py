"""Where workers come from: one that the gateway starts as a subprocess, or given addresses."""

import importlib.util
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from llm_proto import flags
from llm_proto.addresses import Address
from llm_proto.errors import SetupError
from llm_proto.settings import Settings

_EXIT_SECONDS = 2.0


@dataclass(frozen=True)
class RemoteWorkers:
    addresses: list[Address]

    def wait_until_ready(self) -> list[Address]:
        return self.addresses

    def wait_until_ended(self) -> None:
        threading.Event().wait()  # their links reconnect


class LocalWorker:
    """It exits when its standard input closes, so it cannot outlive even a killed gateway."""

    def __init__(self, model: str, *settings: Settings) -> None:
        if importlib.util.find_spec("llm_engine") is None:
            raise SetupError("No engine is installed. Install llm-gateway[local], or use --worker.")
        options = [
            "--supervised",
            "--listen=127.0.0.1:0",
            *(f for group in settings for f in flags.to_flags(group)),
        ]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "llm_engine.worker", *options, "--", model],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,  # a buffer's lock could be held by a thread that is left behind at exit
            start_new_session=True,  # Ctrl-C is for the gateway, which ends its streams first
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()  # it sends its last spans, and exits
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()

    def wait_until_ready(self) -> list[Address]:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if line.startswith(b'{"address"'):
                return [Address.parse(json.loads(line)["address"])]
            if line.startswith(b'{"error"'):
                raise SetupError(json.loads(line)["error"])
        raise SetupError(self.wait_until_ended())

    def wait_until_ended(self) -> str:
        """Returns a sentence on how it ended."""
        assert self._process.stdout is not None
        sys.stdout.buffer.writelines(self._process.stdout)  # or a full pipe could block it
        code = self._process.wait()
        if code == -signal.SIGKILL:
            return "The engine worker was killed, perhaps because there is too little memory."
        return f"The engine worker ended with status {code}."
