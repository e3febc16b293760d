"""Lets a kernel start while the one before it still runs: programmatic dependent launch.

A kernel that is launched with `overlapping()` must call `wait_for_inputs` before it touches any
memory or returns. Before compute capability 9.0, none of this does anything.
"""

from functools import cache

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from llm_engine.backends.cuda.kernels import EXACT

_COMPILES = tl.constexpr(not triton.knobs.runtime.interpret)


@cache
def overlapping() -> dict[str, bool]:
    """Returns the options of such a launch."""
    return {"launch_pdl": bool(_COMPILES and cuda_capability_geq(9)), **EXACT}


@triton.jit
def wait_for_inputs(ADMITS_NEXT: tl.constexpr = True) -> None:
    """Waits until all the earlier kernels have ended, and first lets the next one start.

    A kernel that leaves room on only some multiprocessors should not admit the next: those would
    get most of its programs. That then starts as this one's programs end.
    """
    if _COMPILES:  # noqa: SIM102  # Triton decides each as it compiles
        if cuda_capability_geq(9):
            if ADMITS_NEXT:
                gdc_launch_dependents()
            gdc_wait()
