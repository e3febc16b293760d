"""Counts a model's parameters by how they would be kept, and from that their bytes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class WeightWidths(NamedTuple):
    """The bytes of one weight of each kind, with its share of scales.

    A matrix is a linear layer's or an expert's, and a table is the embedding or the output head.
    """

    plain: float
    matrix: float
    table: float

    def of(self, parameters: int, matrices: int, tables: int = 0) -> int:
        """The bytes of so many parameters, some of which are in matrices and in tables."""
        rest = parameters - matrices - tables
        return round(rest * self.plain + matrices * self.matrix + tables * self.table)


class WeightFootprint(NamedTuple):
    """The memory that weights will take."""

    size: int
    parameters: int
    quantization: str = ""
    quantized_sizes: Callable[[], dict[str, int]] = dict  # under each value of --quantization


class ParameterCounter:
    """Takes the place of a quantizer, and counts the weights that it would round.

    `share` says, by a module's name, how much each of its weights counts.
    """

    def __init__(self, share: Callable[[str], float] | None = None) -> None:
        self._share, self.elements, self.table_elements = share, 0, 0

    def for_tables(self, weight: Tensor, device: torch.device) -> Tensor:
        self.table_elements += weight.numel()
        return weight

    def for_module(self, name: str) -> Callable[[Tensor, torch.device], Tensor]:
        def count(weight: Tensor, device: torch.device) -> Tensor:
            self.elements += round(weight.numel() * (self._share(name) if self._share else 1))
            return weight

        return count
