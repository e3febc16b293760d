"""Real workers behind a real gateway, for the scripts that do things to them."""

import argparse
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECRET = secrets.token_hex(16)


def wait_for(condition: Callable[[], T | None], seconds: float = 300) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting")
        time.sleep(0.05)
    return result


class Process:
    def __init__(self, command: Sequence[str], log: Path) -> None:
        self._command, self._log = command, log
        log.write_text("")
        self.start()

    def start(self) -> None:
        secret = dict.fromkeys(["THROUGHLINE_WORKER_TOKEN", "THROUGHLINE_ADMIN_KEY"], SECRET)
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stderr=log, env=os.environ | secret)

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()

    def events(self, name: str) -> list[Json]:
        lines = self._log.read_text().splitlines()
        return [json.loads(line) for line in lines if f'"event": "{name}"' in line]

    def complaints(self) -> list[str]:
        """The lines of the log that are more than information."""
        lines = self._log.read_text().splitlines()
        return [line for line in lines if '"level": "info"' not in line]

    def wait_until(self, condition: Callable[[], T | None]) -> T:
        """Ends the script, with the process's last words, if that ends first."""

        def found() -> T | None:
            with suppress(OSError):
                if result := condition():
                    return result
            if self.process.poll() is not None:
                sys.exit("\n".join(self.complaints()[-5:]) or f"See {self._log}.")
            return None

        return wait_for(found)


class Gateway(Process):
    def __init__(self, model: str, flags: Sequence[str], log: Path) -> None:
        command = "serve", model, "--port=0", "--grpc-port=0", *flags
        super().__init__([sys.executable, "-m", "llm_gateway", *command], log)
        self.url: str = self.wait_until(lambda: self.events("listening"))[0]["url"]

    def admin(self, action: str = "", address: str = "") -> list[Json]:
        request = urllib.request.Request(
            f"{self.url}/admin/workers/{action}".rstrip("/"),
            json.dumps({"address": address}).encode() if action else None,
            {"authorization": f"Bearer {SECRET}"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return list(json.load(reply)["workers"])

    def wait_for_workers(self, count: int) -> None:
        self.wait_until(lambda: sum(w["state"] == "ready" for w in self.admin()) == count)


@contextmanager
def gateway(model: str, flags: Sequence[str], workers: int, log: Path) -> Iterator[Gateway]:
    started = Gateway(model, flags, log)
    try:
        started.wait_for_workers(workers)
        yield started
    finally:
        started.signal(signal.SIGINT)
        started.process.wait()


@contextmanager
def namespace(number: int) -> Iterator[tuple[list[str], str, Callable[[bool], None]]]:
    """Gives the words that run a command in it, its address, and a switch for its cable."""

    def ip(*words: str) -> None:
        subprocess.run(["ip", *words], check=True)

    def plug(is_in: bool) -> None:
        # Its end goes down, so that ours keeps its route, and packets vanish with no error.
        ip("-n", name, "link", "set", "cable", "up" if is_in else "down")

    name, net = f"chaos{os.getpid()}-{number}", f"198.18.{number}"  # reserved for benchmarks
    with ExitStack() as stack:
        ip("netns", "add", name)
        stack.callback(ip, "netns", "delete", name)
        ip("link", "add", name, "type", "veth", "peer", "name", "cable", "netns", name)
        ip("address", "add", f"{net}.1/24", "dev", name)
        ip("-n", name, "address", "add", f"{net}.2/24", "dev", "cable")
        ip("link", "set", name, "up")
        plug(True)
        try:
            yield ["ip", "netns", "exec", name], f"{net}.2", plug
        finally:
            with suppress(subprocess.CalledProcessError):
                ip("link", "delete", name)


def run_one_of(about: str | None, *measures: Callable[[str, Path], None]) -> None:
    """The command line chooses. Each is given a model and a temporary folder."""
    by_name = {measure.__name__: measure for measure in measures}
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("measure", choices=by_name)
    parser.add_argument("model", nargs="?", default=MODEL)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated$")  # the openai SDK, of its completions route
    with tempfile.TemporaryDirectory() as folder:
        by_name[args.measure](args.model, Path(folder))
