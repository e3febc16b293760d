"""Reads what a request says on thinking and verbosity, as each client spells it."""

from dataclasses import dataclass
from typing import Any

from llm_gateway.dialects.base import Json
from llm_proto.errors import InvalidRequest
from llm_proto.sampling import ThinkingBudget
from llm_proto.validation.fields import checked

# Each hint, with the variables that carry it to a chat template.
_CARRIERS = {
    "reasoning_effort": ("reasoning_effort", "enable_thinking"),
    "verbosity": ("verbosity",),
}


@dataclass(kw_only=True)
class TemplateHints:
    """The fields on thinking and verbosity. Only a budget can be refused; the rest is advice."""

    reasoning_effort: Any = None
    reasoning: Any = None  # as Responses and OpenRouter have it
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

    @property
    def budget(self) -> int | None:
        """The most tokens of reasoning, if these fields set a bound."""
        if self._effort == "none":
            return 0
        for field, key in ("thinking", "budget_tokens"), ("reasoning", "max_tokens"):
            if (tokens := _field(getattr(self, field), key)) is not None:
                try:
                    return int(checked(f"{field}.{key}", tokens, ThinkingBudget))
                except InvalidRequest as error:
                    raise InvalidRequest(str(error), field) from None
        return None

    @property
    def omits_thinking(self) -> bool:
        return bool(_field(self.thinking, "display") == "omitted")

    @property
    def hides_reasoning(self) -> bool:
        return self.omits_thinking or _field(self.reasoning, "exclude") is True

    def unused_by(self, template: str) -> list[str]:
        words = self.words
        return [
            name
            for name in self.given
            if name not in words or not any(variable in template for variable in _CARRIERS[name])
        ]

    @property
    def _effort(self) -> Any:
        is_enabled = _field(self.reasoning, "enabled")
        if _inner(self.thinking, "type") in ("disabled", False) or is_enabled is False:
            return "none"
        effort = self.reasoning_effort or _inner(self.reasoning, "effort")
        thinks = self.thinking or is_enabled or _field(self.reasoning, "max_tokens")
        return effort or ("high" if thinks else None)


def _field(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _inner(value: Any, key: str) -> Any:
    """An object's one field that matters, or what was written in the object's place."""
    return value.get(key) if isinstance(value, dict) else value
