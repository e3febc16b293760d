"""Turns a GGUF model's rotary settings into a config's `rope_parameters`."""

from typing import Any

from llm_proto.hub.gguf.metadata import Metadata

_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
    "attention_factor": "yarn_attn_factor",
}


def rope_parameters(metadata: Metadata) -> dict[str, Any]:
    """Those of the layers of full attention."""
    kind = metadata.get("rope.scaling.type", "linear")
    rope = metadata.pick({ours: f"rope.scaling.{key}" for ours, key in _SCALING.items()})
    if short := metadata.vector("rope_factors_short.weight"):
        long = metadata.vector("rope_factors_long.weight")
        rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        rope |= metadata.pick({"attention_factor": "rope.scaling.attn_factor"})
    elif factors := metadata.vector("rope_freqs.weight"):
        # Llama 3's scaling is stored as its result: a divisor for each frequency, at any length.
        rope = {"rope_type": "divided", "short_factor": factors}
    elif kind != "none" and rope.get("factor"):
        rope["rope_type"] = kind
    else:
        rope = {"rope_type": "default"}
    return rope | {"rope_theta": metadata.get("rope.freq_base", 10000.0)}


def with_mscale(metadata: Metadata, unit: float) -> dict[str, Any]:
    """The same for a family whose YaRN has an `mscale`, which the file has multiplied by `unit`."""
    rope = rope_parameters(metadata)
    if stored := metadata.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(stored / unit, 6))
    return rope


def by_layer_type(metadata: Metadata, **of_full: Any) -> dict[str, Any]:
    """The same for a family whose sliding layers have their own."""
    local = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 10000.0)}
    full = {"rope_theta": metadata["rope.freq_base"], **of_full} if of_full else None
    return {"full_attention": full or rope_parameters(metadata), "sliding_attention": local}
