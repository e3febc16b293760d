"""Builds the formats of structural tags, in which every kind of constraint is first written."""

import json
from typing import Any

from llm_proto.errors import InvalidRequest
from llm_proto.sampling import StructuredOutputsParams
from llm_proto.validation.nesting import check_nesting

Format = dict[str, Any]

MAX_WHITESPACE = 12  # in a row, or a small model may write nothing else
MAX_TAG_DEPTH = 64
FIELD = "structured_outputs"
_SCHEMA_FORMAT_KEYS = {"style", "any_order", "excludes"}  # that a user's tag keeps as they are


def text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}


def optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def json_value(
    schema: Any,
    field: str,
    *,
    strict: bool = True,
    name: str = "",
    whitespace: int = MAX_WHITESPACE,
    allows_extra_keys: bool = False,
) -> Format:
    """The format of JSON that satisfies a schema. `field` and a tool's `name` are for errors."""
    own = {"field": field, "strict": strict, "name": name, "allows_extra_keys": allows_extra_keys}
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": whitespace} | own


def constraint(given: StructuredOutputsParams) -> Format:
    def value(schema: Any, whitespace: Any = None) -> Format:
        if not (isinstance(whitespace, int) and 0 <= whitespace <= 2**16):
            whitespace = 1 if given.disable_any_whitespace else MAX_WHITESPACE
        return json_value(
            _decoded(schema),
            FIELD,
            strict=given.strict,
            whitespace=int(whitespace),
            allows_extra_keys=given.disable_additional_properties is False,
        )

    def with_values(part: Any, depth: int = 0) -> Any:
        if depth > MAX_TAG_DEPTH:
            raise InvalidRequest(f"{FIELD}: the tag is nested over {MAX_TAG_DEPTH} deep.", FIELD)
        if isinstance(part, list | tuple):
            return [with_values(item, depth + 1) for item in part]
        if not isinstance(part, dict):
            return part
        if "json_schema" in part or part.get("type") == "json_schema":
            kind = {"type": part.get("type", "json_schema")}
            given_keys = {key: part[key] for key in part.keys() & _SCHEMA_FORMAT_KEYS}
            return (
                dict(sorted(given_keys.items()))
                | value(part.get("json_schema"), part.get("max_whitespace_cnt"))
                | kind
            )
        return {key: with_values(item, depth + 1) for key, item in part.items()}

    if given.json is not None:
        return value(given.json)
    if given.json_object:
        return value({"type": "object"})
    if given.regex is not None:
        return {"type": "regex", "pattern": given.regex}
    if given.choice is not None:
        return either(*map(text, given.choice))
    if given.grammar is not None:
        syntax = "ebnf" if "::=" in given.grammar else "lark"
        return {"type": "grammar", "grammar": given.grammar, "syntax": syntax, "is_users": True}
    return sequence(with_values(_tag_format(_decoded(given.structural_tag)))) | {"is_users": True}


def _tag_format(tag: Any) -> Format:
    match tag:
        case {"format": dict(format)}:
            return format
        case {"structures": list(items), "triggers": list(triggers)} if all(
            isinstance(item, dict) for item in items
        ):  # the older form
            tags = [
                {"type": "tag", "begin": item.get("begin"), "end": item.get("end")}
                | {"content": {"json_schema": item.get("schema")}}
                for item in items
            ]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    raise InvalidRequest(
        f"{FIELD}: a structural tag needs format, or structures and triggers.", FIELD
    )


def _decoded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    check_nesting(value, FIELD)
    try:
        return json.loads(value)
    except ValueError as error:
        raise InvalidRequest(f"{FIELD}: it is not valid JSON ({error}).", FIELD) from None
