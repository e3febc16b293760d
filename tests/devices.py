"""Chooses the backends to test. Import it before torch or triton.

By default those are the cpu backend, and the cuda backend on an emulated GPU. With
THROUGHLINE_TEST_BACKEND set to `cpu`, `cuda` or `emulated`, it is that one alone.
"""

import ctypes
import importlib
import importlib.util
import os
import sys
from pathlib import Path

ONLY = os.environ.get("THROUGHLINE_TEST_BACKEND")
CPU = ONLY in (None, "cpu")
CUDA = (
    None if ONLY == "cpu" else ONLY or ("emulated" if importlib.util.find_spec("triton") else None)
)
ON_GPU = CUDA == "cuda"
HOST = "cpu" if CPU else "reference"  # to compare the others with
SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
FORKS = sys.platform == "linux" and not (ON_GPU or SANITIZED)  # see fork_server.py

# As in a worker. Threads that spin make torch several times slower beside another test process.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if not ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if CUDA == "emulated":
    importlib.import_module("tests.cuda.interpreter")
    # The entry point of `--backend emulated`, for this process and for those that it starts.
    paths = [str(Path(__file__).parent / "cuda/plugin"), str(Path(__file__).parent.parent)]
    sys.path += paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *paths]))
