"""Tells whether xgrammar, which ignores many keywords in silence, enforces all of a schema."""

from typing import Any

from llm_text.grammar.schema.operands import KEYWORDS
from llm_text.grammar.schema.reader import MAX_DEPTH

_BY_TYPE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "integer": {"minimum", "maximum"},
}
_CONSTANTS = {"string": str, "integer": int, "boolean": bool}


def beyond_xgrammar(schema: Any, place: str = "#", depth: int = 0) -> str | None:
    """The place of a keyword that it would not enforce, if there is one."""
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return None if isinstance(schema, bool) else place
    kind, keywords = str(schema.get("type")), KEYWORDS & schema.keys()
    values = schema.get("enum", [schema.get("const")])
    named = schema.get("properties", {})
    if not all(isinstance(part, dict) for part in (named, schema.get("$defs", {}))):
        return place
    allowed = {"type"} | _BY_TYPE.get(kind, set())
    if len(keywords) == 1:
        allowed |= {"anyOf", "enum", "const"}
        is_definition = str(schema.get("$ref")).rpartition("/")[0] in ("#/$defs", "#/definitions")
        allowed |= {"$ref"} if is_definition else set()
    elif isinstance(values, list) and all(type(v) is _CONSTANTS.get(kind) for v in values):
        allowed = {"type", "enum" if "enum" in schema else "const"}
    if not all(isinstance(name, str) and name in named for name in _listed(schema, "required")):
        allowed.discard("required")
    if named and schema.get("additionalProperties", False) is not False:
        allowed.discard("additionalProperties")  # an escaped key could pose as a named one
    if others := keywords - allowed:
        return f"{place}/{min(others)}"
    parts = {f"anyOf/{i}": part for i, part in enumerate(_listed(schema, "anyOf"))}
    parts |= {key: schema[key] for key in ("items", "additionalProperties") if key in schema}
    for key in "properties", "$defs", "definitions":
        if isinstance(schema.get(key), dict):
            parts |= {f"{key}/{name}": part for name, part in schema[key].items()}
    found = (beyond_xgrammar(part, f"{place}/{path}", depth + 1) for path, part in parts.items())
    return next(filter(None, found), None)


def _listed(schema: dict[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword, []), list) else [None]
