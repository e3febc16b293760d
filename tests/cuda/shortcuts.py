"""Spares Triton's interpreter work that it repeats for every operation. No result changes.

Most of its time goes into building the same few types again, and none into arithmetic.
"""

import triton.language as tl
from triton.language.semantic import TritonSemantic

from tests.cuda.interpreter import interpreter, wraps

_block_types, _tensors, _numpy_types, _computation_types = {}, {}, {}, {}


@wraps(tl.block_type, "__init__")
def _block_type(original, self, element_ty, shape):
    sizes = tuple([getattr(size, "value", size) for size in shape])
    if (fields := _block_types.get(key := (element_ty.name, sizes))) is None:
        original(self, element_ty, shape)
        fields = _block_types[key] = vars(self) | {"sizes": sizes}
    self.__dict__.update(fields, element_ty=element_ty)


@wraps(tl.tensor, "__init__")
def _tensor(original, self, handle, type):
    if (fields := _tensors.get(type.name)) is None:
        original(self, handle, type)
        _tensors[type.name] = vars(self) | {"handle": None}
    else:
        self.__dict__.update(fields, handle=handle, type=type, dtype=type.scalar)


@wraps(TritonSemantic, "broadcast_impl_value")
def _broadcast(original, semantic, a, b):
    """It would broadcast even equal shapes."""
    is_alike = getattr(a.type, "sizes", ()) == getattr(b.type, "sizes", ())
    return (a, b) if is_alike else original(semantic, a, b)


@wraps(TritonSemantic, "computation_type_impl")
def _computation_type(original, semantic, a, a_is_scalar, b, b_is_scalar, div_or_mod):
    if (key := (a.name, a_is_scalar, b.name, b_is_scalar, div_or_mod)) not in _computation_types:
        _computation_types[key] = original(semantic, a, a_is_scalar, b, b_is_scalar, div_or_mod)
    return _computation_types[key]


@wraps(interpreter, "_get_np_dtype")
def _numpy_type(original, dtype):
    if dtype.name not in _numpy_types:
        _numpy_types[dtype.name] = original(dtype)
    return _numpy_types[dtype.name]
