"""NVIDIA's ModelOpt: NVFP4, FP8, the MX formats, and mixtures of them."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import msgspec

from llm_engine.backends.quantized import Coding, Quantized
from llm_engine.models.quantization.format import QuantizationConfig, Target
from llm_engine.models.quantization.fp4 import read_fp4, row_factors
from llm_engine.models.quantization.fp8 import read_fp8
from llm_engine.models.quantization.stored import QuantizedModule

# By `quant_algo`: the coding, and the inputs that share a scale. What it says of activations goes
# unused. The algorithms that are left out have integers, scales for inputs, or other groups.
_ALGORITHMS = {
    "NVFP4": (Coding.NVFP4, 16),
    "W4A16_NVFP4": (Coding.NVFP4, 16),
    "MXFP4": (Coding.MXFP4, 32),
    "W4A16_MXFP4": (Coding.MXFP4, 32),
    "W4A8_MXFP4_FP8": (Coding.MXFP4, 32),
    "FP8": (Coding.FP8, 0),
    "FP8_PER_CHANNEL_PER_TOKEN": (Coding.FP8, 0),
    "FP8_PB_WO": (Coding.FP8, 128),
    "FP8_BLOCK_SCALES": (Coding.FP8, 128),
    "MXFP8": (Coding.FP8, 32),
}
_INSTEAD = "an NVFP4 or FP8 one"


class _Layer(msgspec.Struct):
    quant_algo: str | None = None
    group_size: int | None = None


class _Config(_Layer):
    quantized_layers: dict[str, _Layer] | None = None  # if it is MIXED_PRECISION
    kv_cache_scheme: Any = None


class ModelOpt(QuantizationConfig):
    """Reads checkpoints whose `quant_method` is modelopt. Each module's tensors tell its coding."""

    method, marks = "modelopt", ("weight_scale", "weight_scale_inv")
    aliases = ("modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8")

    def __init__(self, config: dict[str, Any]) -> None:
        own = self.parse(config, _Config)
        layers: dict[str, _Layer] = {"*": own} if own.quant_algo else {}
        if (own.quant_algo or "").upper() == "MIXED_PRECISION":
            layers = own.quantized_layers or {}
        modules = defaultdict(list)
        for name, layer in layers.items():
            modules[self._checked(layer)].append(name)
        if not modules:
            if not own.kv_cache_scheme:
                raise self.refusal("no quantized weights", _INSTEAD)
            self.has_weights = False
            return
        self.set_targets([Target.of(names, *_ALGORITHMS[algo]) for algo, names in modules.items()])
        self._rounds_to_fp8 = "FP8_PB_WO" not in modules  # which is for 16-bit activations

    def read(self, module: QuantizedModule) -> Quantized:
        if not module.is_of("weight", "U8"):
            block = (1, 32) if module.is_of("weight_scale", "U8") else None
            return replace(read_fp8(module, block), rounds_to_fp8=self._rounds_to_fp8)
        if module.is_of("weight_scale", "U8"):
            return read_fp4(module, Coding.MXFP4, "weight")
        factors = row_factors(module, "weight_scale_2")
        return read_fp4(module, Coding.NVFP4, "weight", factors=factors)

    def _checked(self, layer: _Layer) -> str:
        if (algorithm := (layer.quant_algo or "").upper()) not in _ALGORITHMS:
            raise self.refusal(f"the quant_algo {layer.quant_algo}", _INSTEAD)
        coding, group = _ALGORITHMS[algorithm]
        if coding.is_e2m1 and layer.group_size not in (None, group):
            raise self.refusal(f"{algorithm} in groups of {layer.group_size}", f"groups of {group}")
        return algorithm


def as_modelopt(own: Any, beside: dict[str, Any]) -> dict[str, Any] | None:
    """A config in one form, if it or hf_quant_config.json, `beside`, is ModelOpt's.

    That file has the last word, since an export of an FP8 model may keep that model's config.
    """
    own = own if isinstance(own, dict) else {}
    method = str(own.get("quant_method") or "").lower()
    is_named = method.startswith("modelopt") or (not method and "quant_algo" in own)
    config: dict[str, Any] = {}
    for given in (own if is_named else {}, beside):
        nested = given.get("quantization")
        config |= nested if isinstance(nested, dict) else given
    cache = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    has_say = {"": config.get("quant_algo") or cache, "fp8": config.get("quant_algo")}.get(method)
    if not is_named and not has_say:
        return None
    if isinstance(cache, str):
        scheme = {"type": "float", "num_bits": 8} if cache.upper() == "FP8" else {"type": cache}
        config["kv_cache_scheme"] = scheme
    return config | {"quant_method": ModelOpt.method}
