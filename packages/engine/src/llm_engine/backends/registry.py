"""Chooses a backend."""

from importlib.metadata import entry_points

import structlog
import torch

from llm_engine.backends.contract import Backend
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings

log = structlog.get_logger()


def backend_name(settings: EngineSettings) -> str:
    """Returns the backend asked for; or the one named like the device, or else the reference."""
    if settings.backend != "auto":
        return settings.backend
    name = _best_device() if settings.device == "auto" else settings.device.partition(":")[0]
    return name if name in entry_points(group="llm_engine.backends").names else "reference"


def create_backend(settings: EngineSettings, dtype: torch.dtype) -> Backend:
    installed, name = entry_points(group="llm_engine.backends"), backend_name(settings)
    if name not in installed.names:
        known = ", ".join(sorted(installed.names))
        raise SetupError(f"There is no backend {name!r}. These are installed: {known}.")
    backend: Backend = installed[name].load()(settings, dtype)
    backend.check_ops()
    return backend


def _best_device() -> str:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        return "cpu"
    if torch.cuda.get_device_capability() < (8, 0):
        log.warning("using the CPU, since the GPU's compute capability is below 8.0")
        return "cpu"
    return "cuda"
