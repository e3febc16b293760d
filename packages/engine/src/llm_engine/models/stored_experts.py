"""Reads a rank's part of a layer's experts, from a module for each or from stacks of them all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from llm_engine.backends.quantized import Quantized
from llm_engine.layers.sharding import Shard, divide, widened
from llm_engine.models.tensors import Stack, Tensors, join

# Of the held experts' first layer or their second: the weights, and any [experts, rows] biases.
Layer = tuple[Tensor | Quantized, Tensor | None]


class StoredExperts(NamedTuple):
    """A layer's experts. Its readers yield the two layers in turn, to need the memory of one."""

    tensors: Tensors
    shard: Shard
    total: int
    size: int
    inner: int
    has_biases: bool

    @property
    def held(self) -> range:
        """The experts that this rank has."""
        group = self.shard.tensor
        if self.shard.has_whole_experts:
            return divide(self.total, group.size, "experts")[group.rank]
        return range(self.total)

    def from_modules(self, ups: Sequence[str], down: str) -> Iterator[Layer]:
        """Read numbered modules. `ups` has any gate first."""
        size, inner, own = self.size, self.inner, self._units
        yield self._modules(ups, (inner, size), own, range(size), self.has_biases)
        yield self._modules([down], (size, inner), range(size), own, self._adds_bias)

    def from_stacks(self, up: str, down: str, is_gated: bool, interleaved: bool) -> Iterator[Layer]:
        """Read two stacks, as modules or bare tensors. Shapes tell if they are transposed."""
        tensors, size, inner, own = self.tensors, self.size, self.inner, self._units
        suffix = ".weight" if up not in tensors or f"{up}.weight" in tensors else ""
        width, names = inner * (1 + is_gated), (up + suffix, down + suffix)
        shapes = [tensors.checkpoint.stored_shape(tensors.prefix + name) for name in names]
        is_transposed = [shape and shape[2:] for shape in shapes] == [(width,), (size,)]
        halves = [widened(own, 1, offset) for offset in range(0, width, inner)]
        if interleaved:
            halves = [range(2 * own.start + i, 2 * own.stop, 2) for i in (0, 1)]
        first = Stack(names[0], (self.total, width, size), is_transposed)
        second = Stack(names[1], (self.total, size, inner), is_transposed)
        yield self._stack(first, halves, range(size), self.has_biases)
        yield self._stack(second, [range(size)], own, self._adds_bias)

    @property
    def _units(self) -> range:
        """Those that this rank has of each expert."""
        if self.shard.has_whole_experts:
            return range(self.inner)
        return self.shard.part(self.inner, "units of an expert")

    @property
    def _adds_bias(self) -> bool:
        """Ranks that share an expert add up their results, so only one has the second bias."""
        return self.has_biases and (self.shard.has_whole_experts or self.shard.tensor.rank == 0)

    def _modules(
        self, names: Sequence[str], shape: tuple[int, int], rows: range, columns: range, bias: bool
    ) -> Layer:
        tensors, count = self.tensors, len(self.held)
        modules = [f"{i}.{name}." for i in self.held for name in names]
        parts = [tensors.read_matrix(module, shape, rows, columns) for module in modules]
        for each in parts:
            if isinstance(each, Quantized):
                each.check_stackable()
        whole = tensors.fuse(parts, [f"*.{name}" for name in names])
        offsets = [tensors.read(f"{m}bias", shape[0], part=[rows]) for m in modules if bias]
        biases = join(offsets).view(count, -1) if bias else None
        if isinstance(whole, Quantized):
            return whole.stacked(count), biases
        return whole.view(count, -1, whole.shape[1]), biases

    def _stack(self, stack: Stack, rows: list[range], columns: range, bias: bool) -> Layer:
        weight = self.tensors.read_stack(stack, self.held, rows, columns)
        if not bias:
            return weight, None
        name = f"{stack.name.removesuffix('.weight')}_bias"
        biases = self.tensors.read(name, *stack.shape[:2], part=[self.held])
        return weight, join([biases[:, r.start : r.stop : r.step] for r in rows], 1)
