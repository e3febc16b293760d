"""The `gateway bench` and `gateway tune` commands."""

from collections.abc import Callable
from typing import Any

# Each command's name, what runs it, and its groups of settings by title.
COMMANDS: list[tuple[str, Callable[[dict[str, Any]], None], dict[str, type]]] = []
