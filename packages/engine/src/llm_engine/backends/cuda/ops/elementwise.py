"""Leaves products and bounds to torch's own kernels, which a CUDA graph can hold."""

from llm_engine.backends.ops import elementwise as ops

ops.multiply.register("cuda")(ops.multiply.reference)
ops.clamp.register("cuda")(ops.clamp.reference)
