"""Which modules a config says are quantized, for when there are no tensors to say it."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any

from llm_engine.models.quantization.format import QuantizationConfig, Target
from llm_engine.models.quantization.rounding import QUANTIZERS, OnlineQuantizer
from llm_proto.errors import SetupError

_EXCLUSIONS = "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"
# What may come before a text model's layers. One that is built with no weights cannot tell which.
_BODIES = "model.", "model.language_model.", "language_model.model.", "language_model.", "backbone."
_BODY = re.compile(rf"^({'|'.join(map(re.escape, _BODIES))})(?=layers\.)")
_WITHIN_EXPERTS = re.compile(r"(?<=\.experts)\..*")


class _Patterns:
    """Names of modules or of their ancestors, with any wildcards, and expressions after "re:"."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        for pattern in patterns:
            if pattern.startswith("re:"):
                self._expressions.append(_compiled(pattern[3:]))
            elif "*" in pattern:
                self._expressions += [_compiled(fnmatch.translate(pattern + e)) for e in ("", ".*")]
            else:  # a layer's experts are all quantized alike
                self._names.add(_WITHIN_EXPERTS.sub("", _BODY.sub("", pattern)).rstrip("."))

    def __contains__(self, module: str) -> bool:
        own = _BODY.sub("", module)
        steps = own.split(".")
        runs = (steps[start:stop] for stop in range(len(steps) + 1) for start in range(stop))
        return any(".".join(run) in self._names for run in runs) or any(
            each.match(body + own) for each in self._expressions for body in ("", *_BODIES)
        )


class Coverage:
    """A config's targets and exclusions. They size a model, and shape its random weights."""

    def __init__(self, config: dict[str, Any], format: QuantizationConfig) -> None:
        lists = (config.get(key) for key in _EXCLUSIONS)
        self._excluded = _Patterns(str(p) for each in lists if isinstance(each, list) for p in each)
        self._usual = Target(["*"], format.bits, format.nearest)
        self._targets = [(_Patterns(t.modules), t) for t in format.targets or [self._usual]]

    def target(self, module: str) -> Target | None:
        """How a linear layer or a layer's experts are quantized, if they are."""
        if module in self._excluded:
            return None
        # Configs name experts in too many ways to match, and whatever else they do, they pack them.
        otherwise = self._usual if ".experts." in module else None
        return next((target for names, target in self._targets if module in names), otherwise)

    def share(self, module: str) -> float:
        """What a module saves of 16 bits, as a share of what the format's usual layer saves."""
        target = self.target(module)
        return (16 - target.bits) / (16 - self._usual.bits) if target else 0


class StandInQuantizer:
    """Rounds random weights as a published checkpoint would have them. Its tables stay plain."""

    for_tables = None

    def __init__(self, coverage: Coverage, nearest: str) -> None:
        self._coverage, self.bits = coverage, QUANTIZERS[nearest].bits

    def for_module(self, name: str) -> OnlineQuantizer | None:
        target = self._coverage.target(name)
        return QUANTIZERS[target.nearest] if target else None


def _compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise SetupError(
            f"The quantization_config names modules with {expression!r}, which is not a regular "
            f"expression: {error}."
        ) from None
