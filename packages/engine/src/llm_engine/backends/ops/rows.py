"""Ops that look up, copy, add or scale rows."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.packed import weight_of
from llm_engine.backends.ops.registry import op
from llm_engine.backends.parameters import Matrix


@op
def embed(backend: object, ids: Tensor, table: Matrix) -> Tensor:
    """Returns the rows `ids - table.first` of the table's weight, and zeros for those it lacks."""
    held = (ids >= table.first) & (ids < table.first + table.outputs)
    out = torch.zeros(len(ids), table.inputs, device=ids.device)
    out[held] = weight_of(table, ids[held] - table.first)
    return out


@op
def gather(backend: object, x: Tensor, indices: Tensor) -> Tensor:
    """Returns the rows `indices` of `x`. A negative index counts as 0."""
    return x[indices.clamp(min=0)]


@op
def put(backend: object, into: Tensor, x: Tensor, indices: Tensor | None = None) -> None:
    """Sets into[indices] = x, or its first rows, in its own type. A negative index drops a row."""
    rows = torch.arange(len(x), device=x.device) if indices is None else indices
    into[rows[rows >= 0]] = x[rows >= 0]


@op
def join(backend: object, parts: Sequence[Tensor], is_residual: bool = False) -> Tensor:
    """Copies the parts side by side: as activations, or as a residual stream."""
    return torch.cat(list(parts), dim=1)


@op
def add(backend: object, residual: Tensor, update: Tensor) -> None:
    """Adds `update` to `residual` in place, exactly as `norm` does."""
    residual += update


@op
def scale(backend: object, x: Tensor, factor: float) -> None:
    """Multiplies `x` in place."""
    x.mul_(factor)


@embed.example
def _(given: ExampleInputs) -> list[Tensor]:
    table = replace(given.matrix(2, 21), first=2)  # it lacks the token 1
    return [embed.bind(given.backend)(given.batch().token_ids, table)]


@gather.example
def _(given: ExampleInputs) -> list[Tensor]:
    indices = given.ints([3, -1, 1][slot] for slot in given.slots)
    table = given.put(given.random(4, 21), given.backend.activation_dtype)
    return [gather.bind(given.backend)(table, indices)]


@put.example
def _(given: ExampleInputs) -> list[Tensor]:
    into, indices = given.put(given.random(3, 21)), [[0, -1, 2][slot] for slot in given.slots]
    put.bind(given.backend)(into, given.per_sequence(21), given.ints(indices))
    return given.of_slots(into)


@join.example
def _(given: ExampleInputs) -> list[Tensor]:
    parts, joined = [given.per_token(21), given.per_token(40)], join.bind(given.backend)
    return [joined(parts), joined(parts, is_residual=True)]


@add.example
def _(given: ExampleInputs) -> list[Tensor]:
    add.bind(given.backend)(residual := given.per_token(21, torch.float32), given.per_token(21))
    return [residual]


@scale.example
def _(given: ExampleInputs) -> list[Tensor]:
    scale.bind(given.backend)(x := given.per_token(21), 0.3)
    return [x]
