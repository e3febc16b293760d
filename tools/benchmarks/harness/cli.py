"""A script's command line, the first line of its output, and how it ends."""

import argparse
import io
import os
import platform
import re
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from harness.client import RequestFailed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

Args = argparse.Namespace
Measure = Callable[[Args], None]


class Script(argparse.ArgumentParser):
    """Declares a script's arguments, and runs it with them."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description)

    def add_model(self, default: str = MODEL) -> None:
        self.add_argument("model", nargs="?", default=default, help="Default: %(default)s.")

    def add_count(self, flag: str, default: int, meaning: str = "") -> None:
        text = f"{meaning} Default: {default:,}."
        self.add_argument(flag, type=_count, default=default, metavar="N", help=text)

    def add_logs(self) -> None:
        """Adds the flag that `log_folder` reads."""
        self.add_argument("--logs", type=Path, help="A folder. Default: a new temporary one.")

    def add_measures(self, *measures: Measure) -> Measure:
        """Adds an argument that names one of the functions. Returns one that calls that one."""
        by_name = {measure.__name__: measure for measure in measures}
        self.add_argument("measure", choices=by_name)
        return lambda args: by_name[args.measure](args)

    def run(self, measure: Measure) -> None:
        """Names the CPU, without which a figure means little, and calls `measure`."""
        args = self.parse_args()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # figures come minutes apart
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
        print(f"CPU: {_describe_cpu()}")
        try:
            measure(args)
        except RequestFailed as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            sys.exit(130)


def log_folder(args: Args, prefix: str) -> Path:
    """Makes and announces the folder for the servers' logs, which outlives the run."""
    folder: Path = args.logs or Path(tempfile.mkdtemp(prefix=prefix))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Logs are in {folder}")
    return folder


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _describe_cpu() -> str:
    name = platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} cores"
