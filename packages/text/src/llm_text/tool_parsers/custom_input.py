"""Takes the free text of a custom tool out of the arguments of the function that stands for it."""

from collections.abc import Callable

from llm_text.tool_parsers.scanner import Scan, Scanner
from llm_text.tool_parsers.values import read_json_string


class CustomInput:
    """Passes on the first value of a JSON object as it arrives: a string's text, or else JSON."""

    def __init__(self, emit: Callable[[str], None]) -> None:
        self._scanner = Scanner()
        self._steps = self._read(emit)

    def feed(self, text: str) -> None:
        self._scanner.add(text, False)
        next(self._steps, None)

    def _read(self, emit: Callable[[str], None]) -> Scan[None]:
        scanner = self._scanner
        yield from scanner.spaces()
        if not (yield from scanner.take("{")):  # the model gave the text in place of the object
            while True:
                emit((yield from scanner.next()))
        yield from scanner.spaces()
        yield from scanner.json_value(len)
        yield from scanner.take_while(lambda char: char.isspace() or char == ":")
        if (yield from scanner.take('"')):
            yield from read_json_string(scanner, emit)
        else:
            yield from scanner.json_value(emit)
