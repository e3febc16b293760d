"""The backend for NVIDIA GPUs: Triton kernels, cuBLAS and CUDA graphs.

The residual stream is fp32. So are sums and routers' logits. The rest is in the weights' format.
"""

from llm_engine.backends.cuda.backend import CudaBackend
from llm_engine.backends.ops.registry import import_modules

__all__ = ["CudaBackend"]

import_modules(f"{__name__}.ops")
