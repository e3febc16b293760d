"""What a parser finds in a reply: reasoning, text and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llm_text.tool_parsers.custom_input import CustomInput
from llm_text.tools import CustomFunction, Toolbox


@dataclass(slots=True)
class CallDelta:
    """What is new in one tool call. Only its first delta has the id and the name."""

    index: int
    arguments: str = ""  # a piece of their JSON, however the model wrote them
    id: str | None = None
    name: str | None = None
    is_custom: bool = False  # then `arguments` is a piece of the tool's free text


@dataclass(slots=True)
class ReplyDelta:
    """What one piece of a model's output adds to its reply."""

    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyBuilder:
    """Collects what a parser finds, and numbers the calls."""

    def __init__(self, tools: Toolbox, new_id: Callable[[str, int], str]) -> None:
        self.tools = tools
        self.functions = {function.name: function for function in tools.functions}
        self.delta = ReplyDelta()  # replaced after each piece, so do not keep it
        self.call_count = 0
        self.is_in_call = False  # a parser clears it once the call's arguments are whole
        self._new_id = new_id

    def begin_call(self, name: str, call_id: str | None = None) -> Callable[[str], None]:
        """Announce a call, and return the function that adds to its arguments.

        Calls after the first are dropped, unless the request allows parallel ones.
        """
        index = self.call_count
        if index and not self.tools.parallel:
            return lambda _: None
        self.call_count, self.is_in_call = index + 1, True
        is_custom = isinstance(self.functions.get(name), CustomFunction)
        call_id = call_id or self._new_id(name, index)
        self.delta.calls.append(CallDelta(index, "", call_id, name, is_custom))

        def emit(text: str) -> None:
            calls = self.delta.calls
            if not calls or calls[-1].index != index:
                calls.append(CallDelta(index, is_custom=is_custom))
            calls[-1].arguments += text

        return CustomInput(emit).feed if is_custom else emit
