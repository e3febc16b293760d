"""Builds the formats of structural tags, and lowers a request's constraint to one."""

import json
from typing import Any

from llm_proto.errors import InvalidRequest
from llm_proto.sampling import StructuredOutputsParams
from llm_proto.validation.nesting import check_nesting
from llm_text.grammar.budget import MAX_GRAMMAR_BYTES, SchemaBudget
from llm_text.grammar.schema import enforceable

Format = dict[str, Any]

MAX_WHITESPACE = 12  # in a row, or a small model may write nothing else
_FIELD = "structured_outputs"


def text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}


def optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def json_value(
    schema: Any, field: str, whitespace: int = MAX_WHITESPACE, budget: SchemaBudget | None = None
) -> Format:
    """The format of JSON that satisfies a schema. Those of one grammar share a `budget`."""
    rules = enforceable(schema, field, budget or SchemaBudget())
    return {"type": "json_schema", "json_schema": rules, "max_whitespace_cnt": whitespace}


def constraint(given: StructuredOutputsParams) -> Format:
    whitespace = 1 if given.disable_any_whitespace else MAX_WHITESPACE
    if given.json is not None:
        return json_value(_decoded(given.json), _FIELD, whitespace)
    if given.json_object:
        return json_value({"type": "object"}, _FIELD, whitespace)
    if given.regex is not None:
        return {"type": "regex", "pattern": given.regex}
    if given.choice is not None:
        return either(*map(text, given.choice))
    if given.grammar is not None:
        syntax = "ebnf" if "::=" in given.grammar else "lark"
        return {"type": "grammar", "grammar": given.grammar, "syntax": syntax}
    return _structural_tag(_decoded(given.structural_tag))


def source(format: Format) -> str:
    """Serialize a format as the structural tag that a worker compiles."""
    try:
        result = json.dumps({"type": "structural_tag", "format": format}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"{_FIELD}: it is not JSON ({error}).", _FIELD) from None
    if len(result) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"{_FIELD}: it is over {MAX_GRAMMAR_BYTES:,} bytes.", _FIELD)
    return result


def _structural_tag(tag: Any) -> Format:
    budget = SchemaBudget()
    match tag:
        case {"format": dict(format)}:
            return dict(_with_enforceable_schemas(format, budget, 0))
        case {"structures": list(items), "triggers": list(triggers)} if all(
            isinstance(item, dict) for item in items
        ):  # the older form
            tags = [
                {"begin": item.get("begin"), "end": item.get("end")}
                | {"type": "tag"}
                | {"content": json_value(_decoded(item.get("schema")), _FIELD, budget=budget)}
                for item in items
            ]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    raise InvalidRequest(
        f"{_FIELD}: a structural tag needs format, or structures and triggers.", _FIELD
    )


def _with_enforceable_schemas(part: Any, budget: SchemaBudget, depth: int) -> Any:
    if depth > 64:
        raise InvalidRequest(f"{_FIELD}: the structural tag is nested over 64 deep.", _FIELD)
    if isinstance(part, list):
        return [_with_enforceable_schemas(item, budget, depth + 1) for item in part]
    if not isinstance(part, dict):
        return part
    if "json_schema" in part:
        rules = enforceable(part["json_schema"], _FIELD, budget)
        return {"max_whitespace_cnt": MAX_WHITESPACE} | part | {"json_schema": rules}
    return {key: _with_enforceable_schemas(value, budget, depth + 1) for key, value in part.items()}


def _decoded(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    check_nesting(value, _FIELD)
    try:
        return json.loads(value)
    except ValueError as error:
        raise InvalidRequest(f"{_FIELD}: it is not valid JSON ({error}).", _FIELD) from None
