"""The backend of C++ kernels. Its results never depend on the batch."""

from llm_engine.backends.cpu.backend import CpuBackend
from llm_engine.backends.ops.registry import import_modules

__all__ = ["CpuBackend"]

import_modules(f"{__name__}.ops")
