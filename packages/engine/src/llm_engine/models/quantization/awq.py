"""AWQ, as AutoAWQ's GEMM layout has it: [inputs, outputs], with eight outputs to a word."""

from typing import Annotated, Any

import msgspec

from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.format import QuantizationConfig, bits_per_weight
from llm_engine.models.quantization.stored import QuantizedModule, count

_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # a word has its even outputs first


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: Annotated[int, msgspec.Meta(ge=-1)] = 128  # -1 for whole rows
    zero_point: bool = True
    # Each writer names the layout in its own way.
    version: str | None = None
    format: str | None = None
    checkpoint_format: str | None = None
    backend: str | None = None


class Awq(QuantizationConfig):
    """Reads checkpoints whose `quant_method` is awq."""

    method, aliases, marks = "awq", ("awq_marlin", "moe_wna16"), ("qweight",)

    def __init__(self, config: dict[str, Any]) -> None:
        own = self.parse(config, _Config)
        layouts = [own.version, own.format, own.checkpoint_format]
        for layout in filter(None, [*layouts, "llm-awq" if own.backend == "llm-awq" else None]):
            if layout.lower() != "gemm":
                raise self.refusal(f"the {layout} layout", "one in the gemm layout")
        if own.bits != 4:
            raise self.refusal(f"{own.bits} bits", "one with 4")
        if not own.zero_point:
            raise self.refusal("no zero points", "one that has them")
        self.refuse_extras(config)
        self._group = max(own.group_size, 0)
        self.bits, self.nearest = bits_per_weight(4, self._group, True), "int4"

    def read(self, module: QuantizedModule) -> Quantized:
        size, rows, outputs = self._group or module.inputs, module.rows, module.outputs
        groups = count(module.inputs, size)
        whole, part = (module.inputs, outputs), (module.columns, rows)
        codes = module.packed("qweight", 4, whole, part, 1, order=_ORDER)
        zeros = module.packed(
            "qzeros", 4, (groups, outputs), (range(groups), rows), 1, order=_ORDER
        )
        scales = module.scales("scales", (groups, outputs), range(groups), rows)
        return Quantized.of(Coding.INT4, codes.T, scales.T, zeros.T, module.groups(size))
