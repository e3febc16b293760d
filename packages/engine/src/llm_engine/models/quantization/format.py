"""The interface of a published format: which modules it holds, and how to read a part of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec

from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.stored import QuantizedModule
from llm_proto.errors import SetupError

Config = TypeVar("Config")


class Target(NamedTuple):
    """Modules that a config quantizes alike."""

    modules: Sequence[str]  # as `Coverage` matches them
    bits: float  # for each weight, with scales and zeros
    nearest: str  # the rounding that stands for it when weights are random

    @classmethod
    def of(
        cls, modules: Sequence[str], coding: Coding, group: int = 0, has_zeros: bool = False
    ) -> "Target":
        if coding.is_e2m1:  # whose scales take a byte
            return cls(modules, coding.bits + 8 / coding.group, coding.value)
        return cls(modules, bits_per_weight(coding.bits, group, has_zeros), coding.value)


class QuantizationConfig(ABC):
    """A published quantization format. Making one refuses any variant that it cannot read.

    An instance's attributes, names included, are hashed into the weights' digest.
    """

    method: ClassVar[str]  # the config's `quant_method`
    aliases: ClassVar[tuple[str, ...]] = ()  # vLLM's other values of --quantization for it
    marks: ClassVar[tuple[str, ...]]  # a module that has any of these tensors is quantized
    bits: float  # for each weight of a usual layer, with scales and zeros
    nearest: str  # the rounding that stands for it when weights are random
    has_weights = True  # or else it quantizes only the KV cache
    targets: Sequence[Target] = ()  # or else it quantizes all linear layers and experts alike

    @abstractmethod
    def __init__(self, config: dict[str, Any]) -> None: ...

    @abstractmethod
    def read(self, module: QuantizedModule) -> Quantized:
        """Read the wanted part of a quantized module."""

    def set_targets(self, targets: Sequence[Target]) -> None:
        """The usual layer is the narrowest: a mixture is wider only in its smaller modules."""
        self.targets = targets
        _, self.bits, self.nearest = min(targets, key=lambda target: target.bits)

    def parse(self, config: dict[str, Any], kind: type[Config]) -> Config:
        try:
            return msgspec.convert(config, kind)
        except msgspec.ValidationError as error:
            raise self.refusal(f"this quantization_config ({error})", "another export") from None

    def refuse_extras(self, config: dict[str, Any]) -> None:
        """Refuse what GPTQModel can add to a checkpoint, whichever format it writes."""
        if config.get("rotation") or config.get("adapter"):
            extra = "a rotation" if config.get("rotation") else "an adapter"
            raise self.refusal(extra, "one without")
        if (words := config.get("pack_dtype", "int32")) != "int32":
            raise self.refusal(f"words of {words}", "one whose pack_dtype is int32")

    def refusal(self, variant: str, instead: str) -> SetupError:
        return SetupError(
            f"Quantized checkpoints in {self.method} with {variant} are not supported. Use "
            f"{instead}, or the unquantized model with --quantization."
        )


def bits_per_weight(bits: int, group: int | None, has_zeros: bool) -> float:
    """A weight's bits, with its share of its group's 16-bit scale and any 8-bit zero.

    Those of whole rows count as nothing.
    """
    return bits + ((16 + 8 * has_zeros) / group if group and group > 0 else 0)
