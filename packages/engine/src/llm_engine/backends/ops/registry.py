"""Declares ops, and registers each backend's kernels for them.

A registered kernel becomes the method of the op's name on that backend's class. So a call pays for
no dispatch, subclasses inherit kernels, and to define such a method is to register one.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import (
    Any,
    ClassVar,
    Concatenate,
    Generic,
    Literal,
    NoReturn,
    ParamSpec,
    TypeVar,
    overload,
)

from torch import Tensor

from llm_engine.backends.ops.examples import ExampleInputs
from llm_proto.errors import SetupError

P = ParamSpec("P")
R = TypeVar("R")

Kernel = Callable[Concatenate[Any, P], R]  # takes the backend, and then the op's arguments
Example = Callable[[ExampleInputs], Sequence[Tensor]]
# Whose method an op is: the backend's own, or that of its `drafting`.
Owner = Literal["backend", "drafting"]

_ops: dict[str, "Op[..., Any]"] = {}
_classes: dict[tuple[str, Owner], type["OpSet"]] = {}  # by the backend's name


class Op(Generic[P, R]):
    """An operation that layers ask of a backend. Its reference's docstring is its contract."""

    def __init__(
        self, reference: Kernel[P, R], owner: Owner = "backend", feature: str | None = None
    ) -> None:
        """An op with a `feature` is optional: a backend without it lacks only that feature."""
        self.name: str = reference.__name__
        if (other := _ops.get(self.name)) is not None:
            raise SetupError(
                f"The op {self.name!r} is declared by both {other.reference.__module__} and "
                f"{reference.__module__}. Rename one."
            )
        self.reference: Kernel[P, R] = reference
        self.owner, self.feature = owner, feature
        self.kernels: dict[str, Kernel[P, R]] = {}  # by the backend's name
        self.examples: list[Example] = []

        @functools.wraps(reference)
        def missing(backend: object, /, *args: P.args, **kwargs: P.kwargs) -> R:
            self._refuse(backend)

        self.abstract: Kernel[P, R] = missing  # the method of a class that has no kernel for it
        self.register("reference")(reference)
        _ops[self.name] = self

    def register(self, backend: str) -> Callable[[Kernel[P, R]], Kernel[P, R]]:
        """Decorates the kernel for the backend of this name, which need not be imported yet."""

        def decorate(kernel: Kernel[P, R]) -> Kernel[P, R]:
            if backend in self.kernels:
                raise SetupError(
                    f"The op {self.name!r} already has a kernel for the backend {backend!r}. To "
                    "replace it, subclass that backend."
                )
            if (cls := _classes.get((backend, self.owner))) is not None:
                cls.add_kernel(self, kernel)
            self.kernels[backend] = kernel
            return kernel

        return decorate

    def example(self, function: Example) -> Example:
        """Decorates a function that runs the op on test inputs, and returns what to compare.

        Each result has its rows sequence by sequence, so that those of a batch must be the very
        bits of the sequences' own results, one below the other.
        """
        self.examples.append(function)
        return function

    def bind(self, backend: Any) -> Callable[P, R]:
        """Returns the backend's kernel, or raises `SetupError`. The reference never stands in."""
        holder = backend if self.owner == "backend" else backend.drafting
        kernel: Callable[P, R] | None = getattr(holder, self.name, None)
        if kernel is None or getattr(kernel, "__func__", None) is self.abstract:
            self._refuse(backend)
        return kernel

    def _refuse(self, backend: object) -> NoReturn:
        lacks = f"The backend {getattr(backend, 'identity', type(backend).__name__)!r} lacks"
        if self.feature is None:
            raise SetupError(f"{lacks} the op {self.name!r}. Use another --backend.")
        raise SetupError(
            f"{lacks} {self.feature}. Run without it, or use another --backend. The missing op is "
            f"{self.name!r}."
        )


class OpSet:
    """A class whose methods are ops. A subclass with a `name` gets the kernels of that name."""

    op_owner: ClassVar[Owner]

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name is None:
            return
        if (other := _classes.setdefault((name, cls.op_owner), cls)) is not cls:
            raise SetupError(f"Both {other.__name__} and {cls.__name__} are named {name!r}.")
        for each in _ops.values():
            if each.owner == cls.op_owner and name in each.kernels:
                cls.add_kernel(each, each.kernels[name])

    @classmethod
    def add_kernel(cls, op: Op[..., Any], kernel: Callable[..., Any]) -> None:
        """Makes the kernel a method. It may replace an inherited kernel, and nothing else."""
        root = cls.__mro__[cls.__mro__.index(OpSet) - 1]  # `Backend` or `DraftOps`
        is_other_method = getattr(root, op.name, op.abstract) not in (op.abstract, op.reference)
        if is_other_method or op.name in vars(cls):
            raise SetupError(f"The op {op.name!r} would replace {cls.__name__}.{op.name}.")
        setattr(cls, op.name, kernel)


@overload
def op(reference: Kernel[P, R], /) -> Op[P, R]: ...
@overload
def op(*, owner: Owner = ..., feature: str | None = ...) -> Callable[[Kernel[P, R]], Op[P, R]]: ...
def op(reference: Any = None, /, **options: Any) -> Any:
    """Declares an op, by decorating its reference in plain torch. The options are those of `Op`."""
    return functools.partial(Op, **options) if reference is None else Op(reference)


def declared_ops() -> list[Op[..., Any]]:
    """Returns the ops of all modules that have been imported."""
    return list(_ops.values())


def import_modules(package: str) -> None:
    """Imports every module of a package of ops or kernels, so that a new file needs no listing."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
