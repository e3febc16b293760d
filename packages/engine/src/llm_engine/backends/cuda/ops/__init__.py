"""Binds each op to Triton kernels. Every module here is imported with the backend.

A module may hold its op's kernel too. Those in `kernels` share code with each other.
"""
