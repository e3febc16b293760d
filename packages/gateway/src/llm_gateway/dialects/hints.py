"""Reads the hints on thinking and verbosity, as each client spells them. No value is refused."""

from dataclasses import dataclass
from typing import Any

from llm_gateway.dialects.base import Json

# Each hint, with the variables that carry it to a chat template.
_CARRIERS = {
    "reasoning_effort": ("reasoning_effort", "enable_thinking"),
    "verbosity": ("verbosity",),
}


@dataclass(kw_only=True)
class TemplateHints:
    """The request fields that only advise the chat template."""

    reasoning_effort: Any = None
    reasoning: Any = None  # as Responses has it
    thinking: Any = None  # as Messages has it
    verbosity: Any = None

    @property
    def given(self) -> Json:
        both = {"reasoning_effort": self._effort, "verbosity": self.verbosity}
        return {name: value for name, value in both.items() if value not in (None, "")}

    @property
    def words(self) -> Json:
        """The hints that are strings, which a template can be given."""
        return {name: value for name, value in self.given.items() if isinstance(value, str)}

    @property
    def switch(self) -> Json:
        """The variable that turns thinking on or off."""
        effort = self.words.get("reasoning_effort")
        return {"enable_thinking": effort != "none"} if effort else {}

    def unused_by(self, template: str) -> list[str]:
        words = self.words
        return [
            name
            for name in self.given
            if name not in words or not any(variable in template for variable in _CARRIERS[name])
        ]

    @property
    def _effort(self) -> Any:
        thinking = _inner(self.thinking, "type")
        if thinking in ("disabled", False):
            return "none"
        effort = self.reasoning_effort or _inner(self.reasoning, "effort")
        return effort or ("high" if self.thinking else None)


def _inner(value: Any, key: str) -> Any:
    """An object's one field that matters, or what was written in the object's place."""
    return value.get(key) if isinstance(value, dict) else value
