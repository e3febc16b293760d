"""How a job reports to the runner: as marked lines of JSON in its output."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_MARK = "gpu-check figure: "


def report(figure: str, **values: object) -> None:
    """Prints a figure for the runner. With `ok=False` the job goes on, and counts as failed."""
    line = json.dumps({"figure": figure, **values})
    print(f"\n{_MARK}{line}\n", end="", flush=True)  # in one write, so that it stays whole


@contextmanager
def attempt(figure: str) -> Iterator[None]:
    """Reports an exception as a failed figure, so that it does not hide the later ones."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        report(figure, ok=False, error=f"{type(error).__name__}: {error}"[:300])


def parse(line: str) -> dict[str, Any] | None:
    """The figure in a line of output, if it has one."""
    if not line.startswith(_MARK):
        return None
    figure: dict[str, Any] = json.loads(line.removeprefix(_MARK))
    return figure
