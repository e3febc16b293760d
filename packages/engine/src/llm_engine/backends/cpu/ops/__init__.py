"""Binds each op to its C++ kernels in csrc/ops. Every module here is imported with the backend."""
