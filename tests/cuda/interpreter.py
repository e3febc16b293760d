"""Makes Triton's interpreter fit to judge kernels. Import it before anything imports triton.

By itself it computes nonsense in bf16, mistypes comparisons, cannot loop to a run-time bound on
Triton 3.6, and goes outside of tensors without a word. This patches its private parts.
"""

import dataclasses
import os
import sys
from types import SimpleNamespace

assert "triton" not in sys.modules or os.environ.get("TRITON_INTERPRET") == "1"
os.environ["TRITON_INTERPRET"] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.runtime import interpreter  # noqa: E402
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

_tensors = []  # the arguments of the kernel that is running
_patched = set()  # the modules whose helpers it has called


def wraps(owner, name):
    """Replaces a function. The replacement gets the original as its first argument."""

    def replace(new):
        old = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: new(old, *args, **options))

    return replace


def tensor_of(argument):
    """A kernel's argument, or the tensor of a descriptor."""
    return argument.base if isinstance(argument, TensorDescriptor) else argument


def flattened(arguments):
    """A kernel's arguments, with the members of tuples in place of those."""
    for argument in arguments:
        yield from flattened(argument) if isinstance(argument, tuple) else [argument]


def _widen(handle):
    if handle.dtype.scalar == tl.float8e4nv:
        return torch.from_numpy(handle.data.copy()).view(torch.float8_e4m3fn).float().numpy()
    if handle.dtype.scalar != tl.bfloat16:
        return handle.data
    return (handle.data.astype(np.uint32) << 16).view(np.float32)


def _narrow(values, dtype):
    if dtype == tl.float8e4nv:  # which saturates
        rounded = torch.from_numpy(values.astype(np.float32)).clamp(-448, 448)
        return TensorHandle(rounded.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), dtype)
    if dtype != tl.bfloat16:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    rounded = torch.from_numpy(values.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), dtype)


def _cast(_, builder, source, dtype, *rounding):
    return _narrow(_widen(source), dtype.scalar)


wraps(InterpreterBuilder, "cast_impl")(_cast)
wraps(InterpreterBuilder, "create_fp_to_fp")(_cast)
InterpreterBuilder.get_bf16 = lambda _, value: _narrow(np.array([value]), tl.bfloat16)


@wraps(InterpreterBuilder, "binary_op")
def _binary_op(original, builder, a, b, op):
    assert a.dtype.scalar != tl.bfloat16, "widen bf16 to fp32 before computing with it"
    result = original(builder, a, b, op)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


@wraps(InterpreterBuilder, "create_fma")
def _fma(original, builder, a, b, c):
    """Of 16-bit floats, which it would round twice or take for integers."""
    if a.dtype.scalar == tl.float32:
        return original(builder, a, b, c)
    return _narrow(_widen(a).astype(np.float64) * _widen(b) + _widen(c), a.dtype.scalar)


@wraps(InterpreterBuilder, "create_inline_asm")
def _fma_of_pairs(original, builder, text, constraints, values, *rest):
    name = {tl.bfloat16: "bf16", tl.float16: "f16"}.get(values[0].dtype.scalar) if values else None
    if text != f"fma.rn.{name}x2 $0, $1, $2, $3;":
        return original(builder, text, constraints, values, *rest)
    return SimpleNamespace(get_result=lambda _: builder.create_fma(*values))


@wraps(InterpreterBuilder, "create_dot")
def _dot(_, builder, a, b, sums, *precision):
    """In fp64, so that a row's bits do not depend on how BLAS treats the tile's shape."""
    return _narrow(_widen(a).astype(np.float64) @ _widen(b) + sums.data, sums.dtype.scalar)


@wraps(interpreter, "_patch_lang_tensor")
def _allow_run_time_bounds(original, tensor, scope):
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


# For speed only: it computes overflow checks that it then ignores, and patches the whole language
# anew for each call of a helper.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


@wraps(interpreter.InterpretedFunction, "__call__")
def _call_helper(original, helper, *args, **options):
    if helper.fn.__module__ in _patched:
        return helper.rewrite()(*args, **options)
    _patched.add(helper.fn.__module__)
    return original(helper, *args, **options)


@wraps(interpreter.GridExecutor, "__call__")
def _note_tensors(original, executor, *args, **options):
    _patched.clear()
    _tensors[:] = [
        (t.data_ptr(), t.stride(0) * t.itemsize, t[0].nbytes, len(t))
        for t in map(tensor_of, flattened([*args, *options.values()]))
        if isinstance(t, torch.Tensor) and t.numel()
    ]
    with np.errstate(all="ignore"):  # a GPU does not warn of what it computes in masked lanes
        return original(executor, *args, **options)


def _check_addresses(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    addresses = addresses.astype(np.int64)
    for start, stride, row_bytes, rows in _tensors:
        if not len(addresses):
            break
        row, offset = np.divmod(addresses - start, stride)
        addresses = addresses[(row < 0) | (row >= rows) | (offset >= row_bytes)]
    assert not len(addresses), "the kernel touched memory outside of its arguments"


@wraps(InterpreterBuilder, "create_masked_load")
def _load(original, builder, pointers, mask, *args, **options):
    _check_addresses(pointers, mask)
    return original(builder, pointers, mask, *args, **options)


@wraps(InterpreterBuilder, "create_masked_store")
def _store(original, builder, pointers, values, mask, *args, **options):
    _check_addresses(pointers, mask)
    return original(builder, pointers, values, mask, *args, **options)


@wraps(InterpreterBuilder, "create_atomic_rmw")
def _atomic(original, builder, op, pointers, values, mask, *args, **options):
    _check_addresses(pointers, mask)
    return original(builder, op, pointers, values, mask, *args, **options)
