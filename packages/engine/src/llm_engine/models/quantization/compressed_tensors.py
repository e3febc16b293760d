"""compressed-tensors, which llm-compressor writes: [outputs, inputs], in bytes or in words."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.format import QuantizationConfig, Target
from llm_engine.models.quantization.fp4 import read_fp4, row_factors
from llm_engine.models.quantization.stored import QuantizedModule, count

_LAYOUTS = tuple(
    f"{kind}-quantized"
    for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")
)
_CODINGS = {("int", 4): Coding.INT4, ("int", 8): Coding.INT8, ("float", 8): Coding.FP8}
_FP4 = {(16, "tensor_group"): Coding.NVFP4, (32, "group"): Coding.MXFP4}  # by group and strategy
_INSTEAD = "a W4A16, W8A16, W8A8, FP8, NVFP4 or MXFP4 one"

_Side = Annotated[int, msgspec.Meta(ge=1)]


class _Scheme(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: Annotated[int, msgspec.Meta(ge=-1)] | None = None  # -1 for whole rows
    block_structure: tuple[_Side, _Side] | None = None
    sub_block_structure: Any = None
    scale_block_structure: Any = None  # its other name
    dynamic: str | bool = False
    actorder: str | bool | None = None

    @property
    def group(self) -> int:
        """The inputs that share a scale; 0 for whole rows."""
        return self.block_structure[1] if self.block_structure else max(self.group_size or 0, 0)

    @property
    def is_fp4(self) -> bool:
        return (self.type, self.num_bits) == ("float", 4)

    @property
    def coding(self) -> Coding:
        if self.is_fp4:
            return _FP4[self.group, self.strategy or "group"]
        return _CODINGS[self.type, self.num_bits]

    @property
    def is_reordered(self) -> bool:
        """Whether the groups are stored by index. Other kinds of act-order leave no trace."""
        return self.group > 0 and self.actorder in (True, "group", "dynamic")

    def block(self, module: QuantizedModule) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        is_whole = self.strategy == "tensor" or not (self.strategy or self.group_size)
        rows = module.outputs if is_whole else 1
        return self.block_structure or (rows, self.group or module.inputs)


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: _Scheme | None = None
    input_activations: Any = None
    format: str | None = None

    def target(self, weights: _Scheme) -> Target:
        """A target with a capital, such as Linear, is a class."""
        modules = ["*" if name[:1].isupper() else name for name in self.targets or ["*"]]
        return Target.of(modules, weights.coding, weights.group, not weights.symmetric)


class _TransformPlace(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_TransformPlace] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}

    @property
    def online(self) -> list[str]:
        """Where they act on activations. The others are already folded into the stored weights."""
        places = {place.location for each in self.config_groups.values() for place in each.apply}
        return sorted(places - {"weight_input", "weight_output"})


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] | None = None
    format: str = "dense"
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None
    transform_config: _Transforms | None = None
    kv_cache_scheme: dict[str, Any] | None = None


class CompressedTensors(QuantizationConfig):
    """Reads checkpoints whose `quant_method` is compressed-tensors."""

    method, aliases = "compressed-tensors", ("compressed_tensors",)
    marks = ("weight_scale", "weight_packed")

    def __init__(self, config: dict[str, Any]) -> None:
        own = self.parse(config, _Config)
        # Sparse weights that are stored with their zeros are like any others.
        if (sparse := (own.sparsity_config or {}).get("format", "dense")) != "dense":
            raise self.refusal(f"sparsity ({sparse})", "a dense one")
        if own.moe_sparsity_config:
            raise self.refusal("pruned experts (moe_sparsity_config)", "one that has them all")
        if own.transform_config and (online := own.transform_config.online):
            raise self.refusal(f"transforms of activations (at {online[0]})", "one without")
        groups = (own.config_groups or {}).values()
        self._schemes = [
            self._checked(g.weights, g.format or own.format) for g in groups if g.weights
        ]
        # FP8 that was made for 16-bit activations keeps them, in all modules.
        floats = [g for g in groups if g.weights and g.weights.coding is Coding.FP8]
        self._rounds_to_fp8 = all(group.input_activations for group in floats)
        if not self._schemes:
            if not own.kv_cache_scheme:
                raise self.refusal("no quantized weights", _INSTEAD)
            self.has_weights = False
            return
        targets = [group.target(group.weights) for group in groups if group.weights]
        self.set_targets(sorted(targets, key=lambda target: "*" in target.modules))  # names first

    def read(self, module: QuantizedModule) -> Quantized:
        scheme = max(self._schemes, key=lambda each: _fit(each, module))
        coding, block = scheme.coding, scheme.block(module)
        if coding is Coding.MXFP4:
            return read_fp4(module, coding, "weight_packed")
        if coding is Coding.NVFP4:
            factors = row_factors(module, "weight_global_scale", divides=True)
            return read_fp4(module, coding, "weight_packed", factors=factors)
        shape, part = (module.outputs, module.inputs), (module.rows, module.columns)
        if scheme.type == "int" and module.shape("weight_packed") is not None:
            codes = module.packed("weight_packed", scheme.num_bits, shape, part, 1)
        else:
            codes = module.unpacked(coding)
        scales = module.scales("weight_scale", module.grid("weight_scale", block))
        zeros = None if scheme.symmetric else _zeros(scheme, module)
        groups = module.groups(block[1], "weight_g_idx" if scheme.is_reordered else None)
        weight = Quantized.of(coding, codes, module.by_row(scales, block), zeros, groups)
        return replace(weight, rounds_to_fp8=self._rounds_to_fp8)

    def _checked(self, scheme: _Scheme, layout: str) -> _Scheme:
        if layout in ("dense", "fakequant"):
            raise self.refusal("weights that were not compressed", "one saved with save_compressed")
        if layout not in (*_LAYOUTS, "mixed-precision"):
            raise self.refusal(f"the {layout} layout", _INSTEAD)
        if scheme.is_fp4:
            if (kind := (scheme.group, scheme.strategy or "group")) not in _FP4:
                variant = "FP4 in groups of {} with the {} strategy".format(*kind)
                raise self.refusal(variant, "an NVFP4 or MXFP4 one")
            if scheme.is_reordered:
                raise self.refusal("act-order for FP4", "one without")
        elif (scheme.type, scheme.num_bits) not in _CODINGS:
            raise self.refusal(f"{scheme.type} weights of {scheme.num_bits} bits", _INSTEAD)
        elif scheme.strategy not in (None, "tensor", "channel", "group", "block"):
            raise self.refusal(f"the {scheme.strategy} strategy", _INSTEAD)
        if scheme.sub_block_structure or scheme.scale_block_structure:
            raise self.refusal("a sub_block_structure", _INSTEAD)
        if scheme.dynamic:
            raise self.refusal("dynamic scales for weights", _INSTEAD)
        if scheme.type == "float" and not scheme.symmetric:
            raise self.refusal(f"zero points for FP{scheme.num_bits}", "a symmetric one")
        return scheme


def _fit(scheme: _Scheme, module: QuantizedModule) -> tuple[bool, ...]:
    """How well a scheme fits a module's tensors, as a sort key.

    The tensors choose among schemes, since `targets` has the names of modules in memory.
    """
    if scheme.is_fp4 or module.is_of("weight_packed", "U8"):
        has_codes = scheme.is_fp4 and module.is_of("weight_packed", "U8")
    elif (packed := module.shape("weight_packed")) is not None:
        words = count(module.inputs * scheme.num_bits, 32)
        has_codes = scheme.type == "int" and packed == (module.outputs, words)
    else:
        has_codes = module.is_of("weight", "I8") == (scheme.type == "int")
    return (
        has_codes,
        module.shape("weight_scale") == module.grid("weight_scale", scheme.block(module)),
        scheme.symmetric == (module.shape("weight_zero_point") is None),
        scheme.is_reordered == (module.shape("weight_g_idx") is not None),
        scheme.num_bits == 8,  # bytes hold the codes of 4 bits too
    )


def _zeros(scheme: _Scheme, module: QuantizedModule) -> Tensor:
    name, block = "weight_zero_point", scheme.block(module)
    if block[0] == 1 and module.is_of(name, "I32"):
        groups = count(module.inputs, block[1])
        part = module.rows, range(groups)
        return module.packed(name, scheme.num_bits, (module.outputs, groups), part, 0).T
    return module.by_row(module.read(name, [torch.int8], module.grid(name, block)), block)
