"""The RMS norms of all of a token's query heads and of all its key heads.

They take two ops, so that ranks which each have some heads can add up their squares in between.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm_engine.backends.ops.examples import ExampleInputs
from llm_engine.backends.ops.registry import op


@dataclass(frozen=True)
class JointNorm:
    """One rank's part of the two norms. A row begins with its queries, and then has its keys."""

    weight: Tensor  # float32 [queries + keys]
    queries: int  # columns
    keys: int
    # How many squares of each all ranks add up, counting a key as often as ranks have it.
    all_queries: int
    all_keys: int
    eps: float


@op
def mean_squares(backend: object, qkv: Tensor, norm: JointNorm) -> Tensor:
    """Returns float32 [rows, 2]: this rank's terms of the mean squares of queries and of keys."""
    queries, keys = qkv[:, : len(norm.weight)].square().split([norm.queries, norm.keys], dim=1)
    return torch.stack([queries.sum(1) / norm.all_queries, keys.sum(1) / norm.all_keys], dim=1)


@op
def joint_norm(backend: object, qkv: Tensor, squares: Tensor, norm: JointNorm) -> None:
    """Normalizes queries and keys in place. `squares` is the sum of all ranks' `mean_squares`."""
    scales = (squares + norm.eps).rsqrt()
    qkv[:, : norm.queries] *= scales[:, :1]
    qkv[:, norm.queries : len(norm.weight)] *= scales[:, 1:]
    qkv[:, : len(norm.weight)] *= norm.weight


@mean_squares.example
@joint_norm.example
def _(given: ExampleInputs) -> list[Tensor]:
    qkv, norm = given.per_token(90), JointNorm(given.put(given.random(70)), 50, 20, 100, 60, 1e-5)
    squares = mean_squares.bind(given.backend)(qkv, norm)
    joint_norm.bind(given.backend)(qkv, squares, norm)
    return [squares, qkv]
