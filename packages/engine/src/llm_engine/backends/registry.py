"""Chooses a backend."""

from importlib.metadata import entry_points

import torch

from llm_engine.backends.contract import Backend
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings


def create_backend(settings: EngineSettings, dtype: torch.dtype) -> Backend:
    """The named backend; or the one named like the device, and failing that the reference."""
    installed = entry_points(group="llm_engine.backends")
    name = settings.backend
    if name == "auto":
        name = "cpu" if settings.device == "auto" else settings.device.partition(":")[0]
        name = name if name in installed.names else "reference"
    if name not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise SetupError(f"There is no backend {name!r}. These are installed: {known}.")
    backend: Backend = installed[name].load()(settings, dtype)
    return backend
