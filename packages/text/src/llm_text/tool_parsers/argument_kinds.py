"""The types that a tool's schema allows for each argument, for formats whose values have none."""

from contextlib import suppress
from typing import Any

from llm_text.grammar.budget import Budget, Unenforceable
from llm_text.grammar.schema.notations import Kind, kinds_of
from llm_text.grammar.schema.reader import Reader, Refusal
from llm_text.grammar.schema.solver import Solver
from llm_text.grammar.schema.values import ANY_VALUE, Shape

_STEPS = 4000  # few, since a reply is parsed on the event loop


class ArgumentKinds:
    """It reads a schema as the grammar does, so that both take a value for the same type."""

    def __init__(self, schema: dict[str, Any] | None) -> None:
        self._schema, self._solver = schema or {}, Solver(Budget(_STEPS))
        self._shapes: tuple[Shape, ...] = ()
        with suppress(Refusal, Unenforceable, RecursionError):
            root = Reader(self._schema, self._solver.budget, []).read()
            self._shapes = self._solver.values((root,)).objects

    def of(self, name: str) -> set[Kind]:
        with suppress(Unenforceable, RecursionError):
            naming = [shape for shape in self._shapes if name in shape.names] or self._shapes
            terms = (self._solver.member(shape, name) for shape in naming)
            if kinds := set[Kind]().union(*(kinds_of(self._solver.values(t)) for t in terms)):
                return kinds
        match self._schema:  # it is too large to be worked out
            case {"properties": dict(named)} if isinstance(own := named.get(name), dict):
                if own.get("type") == "string":
                    return {"string"}
        return kinds_of(ANY_VALUE)
