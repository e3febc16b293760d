"""Finds the ptxas with which Triton assembles kernels: the only use of Triton's private API."""

import importlib
import os
from typing import NamedTuple

import triton

from llm_proto.errors import SetupError

# Earlier ones can reuse a register that a wgmma is still reading, which makes a product wrong.
SAFE_FOR_WGMMA = (13, 3)


class Ptxas(NamedTuple):
    """An assembler of NVIDIA's, as Triton has found it."""

    path: str
    version: tuple[int, int]
    variable: str  # of the environment, which names another in its place

    def __str__(self) -> str:
        return "ptxas {}.{}".format(*self.version)

    @property
    def remedy(self) -> str:
        """How to get one that is safe for wgmma."""
        major, minor = SAFE_FOR_WGMMA
        remedy = (
            f"Use the one that comes with Triton 3.9 or later, or set {self.variable} to the ptxas "
            f"of CUDA {major}.{minor} or later. With that one, Triton 3.6 also needs "
            "PTXAS_OPTIONS=--regAllocOptLevel=2."
        )
        if (named := os.environ.get(self.variable, self.path)) != self.path:
            remedy += f" Triton passes over {named!r}, since it does not run."
        return remedy


def find_ptxas(capability: tuple[int, int]) -> Ptxas:
    """Asks Triton which ptxas it uses for a GPU.

    It has two, and takes its own in silence if the one named does not run.
    """
    try:
        compiler = importlib.import_module("triton.backends.nvidia.compiler")
        tool = compiler.get_ptxas(10 * capability[0] + capability[1])
        path, version, is_first = tool.path, tool.version, tool == triton.knobs.nvidia.ptxas
    except (AttributeError, ImportError) as error:
        raise SetupError(
            f"Triton {triton.__version__} lacks a private API that the cuda backend needs "
            f"({error}). Install a version of Triton that llm-engine supports."
        ) from None
    except (OSError, RuntimeError) as error:
        raise SetupError(
            f"Triton cannot run ptxas: {error}. Check TRITON_PTXAS_PATH and "
            "TRITON_PTXAS_BLACKWELL_PATH, or install Triton again."
        ) from None
    major, minor = map(int, version.split("."))
    variable = "TRITON_PTXAS_PATH" if is_first else "TRITON_PTXAS_BLACKWELL_PATH"
    return Ptxas(path, (major, minor), variable)
