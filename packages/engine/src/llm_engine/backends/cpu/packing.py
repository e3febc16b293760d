"""Lays weights out as csrc/ops/panels.h reads them, on huge pages."""

import torch
from torch import Tensor

from llm_engine.backends.host import lazy_zeros
from llm_engine.backends.parameters import Activation, Matrix

_ARENA_BYTES = 2**28
_SLICE_ELEMENTS = 2**20  # bounds the temporary copies


class Packer:
    """Matrices lie one after another, so that a step reads memory from front to back."""

    def __init__(self, lanes: int, dtype: torch.dtype) -> None:
        self.lanes = lanes
        self.dtype = dtype
        self._arena = torch.empty(0, dtype=dtype)

    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix:
        stack, gated = weight if weight.dim() == 3 else weight[None], activation.is_gated
        outputs, inputs = stack.shape[1] // (2 if gated else 1), stack.shape[2]
        order = self._column_order(outputs, gated)
        panels = self.allocate(len(stack) * order.numel() * inputs).view(
            -1, 2 * self.lanes * inputs
        )
        for into, one in zip(panels.split(len(order)), stack, strict=True):
            self._fill(into, one, order)
        packed_bias = None if bias is None else bias[order.flatten()].float()
        return Matrix(panels, packed_bias, activation, inputs, outputs, len(stack))

    def arrange(self, weight: Tensor, gated: bool) -> Tensor:
        """Its panels, outside of the arena."""
        order = self._column_order(len(weight) // (2 if gated else 1), gated)
        panels = torch.empty(len(order), 2 * self.lanes * weight.shape[1], dtype=self.dtype)
        self._fill(panels, weight, order)
        return panels.flatten()

    def _fill(self, panels: Tensor, weight: Tensor, order: Tensor) -> None:
        step = max(1, _SLICE_ELEMENTS // panels.shape[1])
        # bf16 columns are paired across the two vectors; other formats have one after the other.
        layout = order.mT if self.dtype == torch.bfloat16 else order
        for into, columns in zip(panels.split(step), layout.flatten(1).split(step), strict=True):
            into.view(len(into), weight.shape[1], -1).copy_(weight[columns].mT)

    def _column_order(self, outputs: int, gated: bool) -> Tensor:
        """[panels, 2, lanes]: each lane's row of the weight. Lanes to spare repeat the last."""
        width = self.lanes if gated else 2 * self.lanes
        columns = torch.arange(-(-outputs // width) * width).clamp(max=outputs - 1)
        if gated:
            gates = columns.view(-1, self.lanes)
            return torch.stack([gates, gates + outputs], dim=1)
        return columns.view(-1, 2, self.lanes)

    def allocate(self, elements: int) -> Tensor:
        if len(self._arena) < elements:
            size = max(elements, _ARENA_BYTES // self.dtype.itemsize)
            self._arena = lazy_zeros(size, dtype=self.dtype, huge_pages=True)
        taken, self._arena = self._arena[:elements], self._arena[elements:]
        return taken
