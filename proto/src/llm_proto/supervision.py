"""How a process that a gateway has started reports to it, and ends with it."""

import json
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from llm_proto.addresses import Address
from llm_proto.errors import SetupError

HELP = (
    "Report the address, or why it cannot start, as a JSON line on standard output; "
    "and exit when standard input closes."
)


def announce(address: Address) -> None:
    print(json.dumps({"address": str(address)}), flush=True)


def fail(command: str, error: SetupError, is_supervised: bool) -> NoReturn:
    if not is_supervised:
        sys.exit(f"{command}: {error}")
    report(command, str(error), is_supervised)
    sys.exit(1)


def report(command: str, failure: str, is_supervised: bool) -> None:
    if is_supervised:
        print(json.dumps({"error": failure}), flush=True)
    else:
        print(f"{command}: {failure}", file=sys.stderr, flush=True)


def end_with_supervisor(end: Callable[[], object]) -> None:
    """The pipe closes however the supervisor ends, SIGKILL included."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        end()

    threading.Thread(target=watch, daemon=True).start()
