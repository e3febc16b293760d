"""A checkpoint in which some modules are stored quantized."""

import math

import xxhash
from torch import Tensor

from llm_engine.backends.quantized import Quantized
from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.quantization.format import QuantizationConfig
from llm_engine.models.quantization.stored import QuantizedModule, stored_name
from llm_engine.models.tensors import Stack, TensorSource
from llm_proto.errors import SetupError


class QuantizedCheckpoint(TensorSource):
    """A checkpoint whose quantized modules seem to have a `weight`, widened when it is read."""

    def __init__(self, checkpoint: Checkpoint, format: QuantizationConfig) -> None:
        self._checkpoint, self._format = checkpoint, format

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint or self._is_quantized(name)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.read_part(name, shape, ())

    def read_part(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if not self._is_quantized(name):
            return self._checkpoint.read_part(name, shape, part)
        if len(shape) != 2:
            raise SetupError(
                f"The tensor {name!r} is quantized, and only matrices can be: it is {list(shape)}. "
                "Use the unquantized model with --quantization."
            )
        rows, columns = (*part, slice(None), slice(None))[:2]
        own = range(shape[0])[rows], range(shape[1])[columns]
        module = QuantizedModule(self._checkpoint, name, shape[0], shape[1], *own)
        return self._format.read(module).widened().contiguous()

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        return self._checkpoint.stored_shape(name)

    def read_quantized(
        self, module: str, shape: tuple[int, int], rows: range, columns: range
    ) -> Quantized | None:
        if not self._is_quantized(name := f"{module}.weight"):
            return None
        return self._format.read(QuantizedModule(self._checkpoint, name, *shape, rows, columns))

    def read_stacked(
        self, stack: Stack, index: int, rows: range, columns: range
    ) -> Quantized | None:
        name, (count, outputs, inputs), is_transposed = stack
        if not self._is_quantized(name):
            return None
        part = outputs, inputs, rows, columns
        return self._format.read(
            QuantizedModule(self._checkpoint, name, *part, count, index, is_transposed)
        )

    def weight_bytes(self, plain: int) -> int:
        """The memory that the weights take, at `plain` bytes for each that is not quantized."""
        return sum(
            math.prod(entry.shape)
            * (entry.itemsize if self._is_quantized(_weight_of(name)) else plain)
            for name, entry in self._checkpoint.entries.items()
        )

    def finish(self) -> bytes:
        """Return a digest of the tensors that were read, and of their format.

        The same tensors are other weights under another config, as with GPTQ's two versions.
        """
        meaning = repr(sorted(vars(self._format).items())).encode()
        return xxhash.xxh3_128_digest(self._checkpoint.finish() + meaning)

    def _is_quantized(self, name: str) -> bool:
        checkpoint = self._checkpoint
        return any(stored_name(checkpoint, name, mark) in checkpoint for mark in self._format.marks)


def _weight_of(name: str) -> str:
    """The weight that a stored tensor goes with."""
    module, _, tensor = name.rpartition(".")
    stack, found, _ = tensor.partition("_proj")
    return f"{module}.{stack}{found}" if found else f"{module}.weight"
