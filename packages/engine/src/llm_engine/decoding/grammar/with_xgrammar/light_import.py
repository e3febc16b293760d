"""Imports xgrammar without torch and transformers, of which compiling needs nothing.

That saves the helper process two seconds and 500 MB. Use it in no other process.
"""

import importlib
import sys
from types import ModuleType
from typing import Any


class _Absent(ModuleType):
    """A module whose every name is a class that does nothing, as annotations need."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *_, **__: None})


def import_xgrammar() -> None:
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None  # xgrammar's binding uses torch only if it can be imported
    importlib.import_module("tvm_ffi")
    modules.update({name: _Absent(name) for name in ("torch", "transformers")})
    importlib.import_module("xgrammar")
