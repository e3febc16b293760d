"""The workers that a gateway starts as subprocesses."""

import importlib.util
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from llm_proto import flags
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings, TelemetrySettings
from llm_proto.trust import TOKEN_VARIABLE

_EXIT_SECONDS = 2.0


class LocalWorker:
    """It exits when its standard input closes, so it cannot outlive even a killed gateway."""

    def __init__(self, model: int, arguments: list[str], token: str) -> None:
        self.model = model
        self._command = [sys.executable, "-P", "-m", "llm_engine.worker", *arguments]
        self._token = token
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {TOKEN_VARIABLE: self._token},  # others could read it in a flag
            bufsize=0,  # a buffer's lock could be held by a thread that is left behind at exit
            start_new_session=True,  # Ctrl-C is for the gateway, which ends its streams first
        )

    def ask_to_exit(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def wait_until_ready(self) -> str:
        """Returns its address. If it raises, the process has ended."""
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith(b'{"address"'):
                return str(json.loads(line)["address"])
            if line.startswith(b'{"error"'):
                self.wait_until_ended()
                raise SetupError(json.loads(line)["error"])
        raise SetupError(self.wait_until_ended())

    def wait_until_ended(self) -> str:
        """Returns a sentence on how it ended."""
        assert self.process.stdout is not None
        with self.process.stdout as output:
            sys.stdout.buffer.writelines(output)  # or a full pipe could block it
        code = self.process.wait()
        self.ask_to_exit()
        if code == -signal.SIGKILL:
            return "The engine worker was killed, perhaps because there is too little memory."
        return f"The engine worker ended with status {code}."


class LocalWorkers:
    """So many replicas of each model. It starts them at once, and ends them on leaving."""

    def __init__(
        self,
        models: Sequence[str],
        replicas: int,
        engine: EngineSettings,
        telemetry: TelemetrySettings,
    ) -> None:
        if models and importlib.util.find_spec("llm_engine") is None:
            raise SetupError("No engine is installed. Install llm-gateway[local], or use --worker.")
        self.token = secrets.token_hex(32)
        self.step_timeout = engine.step_timeout
        self.workers: list[LocalWorker] = []
        options = ["--supervised", "--listen=127.0.0.1:0", f"--data-parallel-size={replicas}"]
        options += [*flags.to_flags(engine), *flags.to_flags(telemetry)]
        for rank in range(len(models) * replicas):
            own = [f"--data-parallel-rank={rank}", "--", models[rank // replicas]]
            self.workers.append(LocalWorker(rank // replicas, options + own, self.token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.ask_to_exit()  # it sends its last spans first
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in self.workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(deadline - time.monotonic(), 0))
            worker.process.kill()
            worker.process.wait()
