"""GPTQ, as AutoGPTQ and GPTQModel write it: [inputs, outputs], with several inputs to a word."""

from typing import Annotated, Any

import msgspec

from llm_engine.backends.quantized import Quantized
from llm_engine.models.quantization.format import QuantizationConfig, bits_per_weight
from llm_engine.models.quantization.stored import INTEGERS, QuantizedModule, count

# The first version stores each zero less one. GPTQModel subtracts from whole words, so that a zero
# of 0 borrows from its neighbour, and only adding to whole words undoes that.
_ONES = {4: 0x11111111, 8: 0x01010101}

_Group = Annotated[int, msgspec.Meta(ge=-1)]  # -1 for whole rows


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: _Group | None = None


class _Config(msgspec.Struct):
    bits: int
    group_size: _Group = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    dynamic: dict[str, _Override | bool | None] | None = None  # for some modules


class Gptq(QuantizationConfig):
    """Reads checkpoints whose `quant_method` is gptq."""

    method, aliases, marks = "gptq", ("gptq_marlin", "moe_wna16"), ("qweight",)

    def __init__(self, config: dict[str, Any]) -> None:
        own = self.parse(config, _Config)
        layout = "marlin" if own.is_marlin_format else own.checkpoint_format or own.format or "gptq"
        if layout.lower() not in ("gptq", "gptq_v2"):
            raise self.refusal(f"the {layout} layout", "one in the gptq or gptq_v2 layout")
        self.refuse_extras(config)
        overrides = [each for each in (own.dynamic or {}).values() if isinstance(each, _Override)]
        self._kinds = [
            (each.bits or own.bits, max(each.group_size or own.group_size, 0))
            for each in (_Override(), *overrides)
        ]
        for bits, _ in self._kinds:
            if bits not in INTEGERS:
                raise self.refusal(f"{bits} bits", "one with 4 or 8")
        self._is_first_version = layout.lower() == "gptq"
        self._is_reordered = own.desc_act and not own.static_groups and own.group_size > 0
        self.bits = bits_per_weight(own.bits, own.group_size, not own.sym)
        self.nearest = f"int{own.bits}"

    def read(self, module: QuantizedModule) -> Quantized:
        (bits, size), rows, outputs = self._kind(module), module.rows, module.outputs
        groups, ones = count(module.inputs, size), _ONES[bits] * self._is_first_version
        codes = module.packed("qweight", bits, (module.inputs, outputs), (module.columns, rows), 0)
        whole, part = (groups, outputs), (range(groups), rows)
        zeros = module.packed("qzeros", bits, whole, part, 1, addend=ones)
        scales = module.scales("scales", whole, *part)
        has_index = self._is_reordered or module.shape("g_idx") is not None
        index = module.groups(size, "g_idx" if has_index else None)
        return Quantized.of(INTEGERS[bits], codes, scales.T, zeros.T, index)

    def _kind(self, module: QuantizedModule) -> tuple[int, int]:
        """A module's bits and group size: those of the config's that give its tensors' shapes."""
        inputs, outputs = module.inputs, module.outputs
        kinds = [(bits, size or inputs) for bits, size in self._kinds]
        fitting = (
            (bits, size)
            for bits, size in kinds
            if module.shape("qweight") == (count(inputs * bits, 32), outputs)
            and module.shape("scales") == (count(inputs, size), outputs)
        )
        return next(fitting, kinds[0])
