"""The scales that a checkpoint stores for an 8-bit KV cache."""

from typing import Any

import structlog
import torch
from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.models.checkpoint import Checkpoint
from llm_proto.errors import SetupError

log = structlog.get_logger()

# The tensors for keys and for values, under a layer's attention module.
_NAMES = (
    ("k_scale", "v_scale"),  # compressed-tensors
    ("k_proj.k_scale", "v_proj.v_scale"),  # ModelOpt
    ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),  # Quark, and AutoFP8
    ("kv_scale", "kv_scale"),  # the first FP8 checkpoints
)
_ENDINGS = tuple(f".{name}" for pair in _NAMES for name in pair)
# What a `kv_cache_scheme` may say, and what compressed-tensors takes where it says nothing.
_DEFAULTS = {"type": "int", "num_bits": 8, "symmetric": True, "dynamic": False}
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "type": ("float",),
    "num_bits": (8,),
    "symmetric": (True,),
    "dynamic": (False,),
    "strategy": (None, "tensor", "attn_head"),
}


class KVScales:
    """Hands each layer its scales. A wider cache needs none, and is more exact without them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        scheme: dict[str, Any] | None,
        is_quiet: bool = False,
    ) -> None:
        """`scheme` is the config's `kv_cache_scheme`."""
        self._backend, self._is_quiet = backend, is_quiet
        self._is_fp8 = backend.kv_dtype == torch.uint8
        self._scaled = self._unscaled = 0  # layers
        # Read even if they go unused, so that the weights' digest is the same for any cache.
        names = sorted(name for name in checkpoint.entries if name.endswith(_ENDINGS))
        self._stored = {name: checkpoint.load(name, checkpoint.shape(name), ()) for name in names}
        if self._is_fp8 and scheme:
            _check(scheme)

    def of(self, module: str, kv_heads: int, own: range) -> Tensor | None:
        """The `LayerCache.scales` of a layer's heads `own`. `module` ends with a dot."""
        if not self._is_fp8:
            return None
        pairs = ([module + name for name in pair] for pair in _NAMES)
        names = next((pair for pair in pairs if self._stored.keys() & pair), None)
        if names is None or not self._backend.has_kv_scales:
            self._unscaled += 1
            return None
        self._scaled += 1
        scales = torch.stack([self._by_head(name, kv_heads) for name in names])
        return scales[:, own.start : own.stop].contiguous().to(self._backend.device)

    def finish(self) -> None:
        """Warn or refuse if any of an 8-bit cache has no scale. Call it once the model is built."""
        if not self._is_fp8 or (self._scaled and not self._unscaled):
            return
        if self._stored and not self._scaled + self._unscaled:
            raise _refusal(
                f"{min(self._stored)!r}, since it is a scale of latent attention or of a model "
                "that transformers runs"
            )
        if not self._is_quiet:
            is_passed_over = self._stored and not self._backend.has_kv_scales
            log.warning(
                "the fp8 KV cache has no scales, so keys and values beyond 448 are clipped",
                cause="the backend cannot apply them"
                if is_passed_over
                else "the checkpoint lacks k_scale and v_scale",
                remedy="check it with `engine-bench quality`, or use --kv-cache-dtype auto",
            )

    def _by_head(self, name: str, kv_heads: int) -> Tensor:
        if (scale := self._stored.get(name)) is None:
            raise _refusal(f"the scales of a layer that lacks {name!r}")
        if not scale.is_floating_point() or scale.numel() not in (1, kv_heads):
            raise _refusal(
                f"{name!r}, which is {scale.dtype} {list(scale.shape)}: a scale is one float, or "
                f"one for each of the {kv_heads} KV heads"
            )
        scale = scale.float().flatten().expand(kv_heads)
        if not (scale.isfinite() & (scale > 0)).all():
            raise _refusal(f"{name!r}, which has values that are not positive and finite")
        return scale


def _check(scheme: dict[str, Any]) -> None:
    for key, values in _SUPPORTED.items():
        if (value := scheme.get(key, _DEFAULTS.get(key))) not in values:
            raise _refusal(f"a kv_cache_scheme whose {key} is {value!r}")


def _refusal(what: str) -> SetupError:
    return SetupError(
        f"--kv-cache-dtype fp8 cannot apply {what}. Leave the flag out: the default cache needs "
        "no scales."
    )
