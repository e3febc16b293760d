"""The padding of rows."""

_ALIGNMENT = 16  # elements between rows, for wide loads and cuBLAS's fast kernels


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
