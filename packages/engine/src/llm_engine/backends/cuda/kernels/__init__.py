"""Triton kernels, each beside the function that launches it.

A launch may depend on the number of rows, but a kernel's variant depends on little else than the
model, so that a warm-up compiles them all. Values are widened to fp32 as they are loaded.
Annotations that are not Triton's own are quoted, because it refuses other globals.
"""

# For every launch. The compiler must not fuse on its own: two copies of one formula, in two tiles
# or two passes, could then round differently.
EXACT = {"enable_fp_fusion": False}
