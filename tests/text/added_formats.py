"""Tool-call formats that are not JSON between markers, written as later ones will be."""

import json

from llm_text.grammar import formats
from llm_text.tool_parsers.base import InlineToolParser, ToolParser


def until(scanner, end, emit):
    """Tells whether `end` came before the end of the text."""
    while not (yield from scanner.take(end)):
        if not (char := (yield from scanner.next())):
            return False
        emit(char)
    return True


def word(scanner, end):
    chars = []
    return "".join(chars) if (yield from until(scanner, end, chars.append)) else None


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


class XmlToolParser(InlineToolParser):
    """Values are bare text, and have the type that the tool's schema gives them."""

    def write(self, calls):
        return "".join(
            f"<tool_call><function={name}>"
            + "".join(f"<parameter={key}>{value}</parameter>" for key, value in arguments.items())
            + "</function>"
            for name, arguments in calls
        )

    def calls_grammar(self, tools):
        calls = []
        for function, schema in tools.schemas():
            parameters = [
                tag(f"<parameter={key}>", self._value_grammar(kind), "</parameter>")
                for key, kind in schema["properties"].items()
            ]
            begin = f"<tool_call><function={function.name}>"
            calls.append(tag(begin, formats.sequence(*parameters), "</function>"))
        return {"type": "plus", "content": formats.either(*calls)}

    def _value_grammar(self, schema):
        is_text = schema["type"] == "string"
        return {"type": "any_text"} if is_text else formats.json_value(schema, "tools")

    def parse_calls(self, scanner, reply, at_start):
        scanner.mark()
        is_call = yield from scanner.take("<tool_call><function=")
        if not is_call or (name := (yield from word(scanner, ">"))) not in reply.functions:
            scanner.rewind()
            return False
        scanner.commit()
        emit, kinds = reply.begin_call(name), reply.functions[name].parameters["properties"]
        emit("{")
        comma = ""
        while (yield from scanner.take("<parameter=")) and (key := (yield from word(scanner, ">"))):
            quote = '"' * (kinds[key]["type"] == "string")
            emit(f'{comma}"{key}": {quote}')
            yield from until(scanner, "</parameter>", lambda char: emit(json.dumps(char)[1:-1]))
            emit(quote)
            comma = ", "
        if (yield from scanner.take("</function>")):
            emit("}")
            reply.is_in_call = False
        return True


class ChannelToolParser(ToolParser):
    """All of a reply is messages, whose channel says whether they are reasoning, text or a call."""

    def has_markup(self, tools):
        return True

    def write(self, calls):
        return "".join(f"<|channel|>to={n}<|message|>{json.dumps(a)}<|end|>" for n, a in calls)

    def grammar(self, tools, answer):
        def message(channel, content):
            return tag(f"<|channel|>{channel}<|message|>", content, "<|end|>")

        thought = formats.optional(message("analysis", {"type": "any_text"}))
        return answer and formats.sequence(thought, message("final", answer))

    def parse(self, scanner, reply):
        def add(part):
            return lambda char: setattr(reply.delta, part, getattr(reply.delta, part) + char)

        while (yield from scanner.take("<|channel|>")):
            channel = (yield from word(scanner, "<|message|>")) or ""
            if channel.startswith("to="):
                emit = reply.begin_call(channel.removeprefix("to="))
            else:
                emit = add("reasoning" if channel == "analysis" else "text")
            reply.is_in_call &= not (yield from until(scanner, "<|end|>", emit))


XML = XmlToolParser(
    signs=("<function=", "<parameter="),
    start_markers=("<tool_call>",),
    end_markers=("</function>",),
)
CHANNELS = ChannelToolParser(
    signs=("<|channel|>",), start_markers=("<|channel|>",), inner_markers=("<|message|>", "<|end|>")
)
