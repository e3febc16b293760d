"""Repeats in a tool's descriptions what its chat template would drop of its schema.

Some templates rewrite a schema in a notation of their own, which has only the simplest keywords.
"""

import json
import re
from typing import Any

_DROPPED = re.compile(r'"(\$ref|anyOf|oneOf|allOf|const|prefixItems)": ')
_ROOT_KEYWORDS = ("$ref", "anyOf", "oneOf", "allOf", "$defs", "definitions")
_TAKEN_FOR_KEYWORDS = ("description", "type", "properties", "required", "nullable")


def with_schema_notes(function: dict[str, Any], keeps_any_property: bool) -> dict[str, Any]:
    """Without `keeps_any_property`, the template drops those that are named like a keyword."""
    parameters = function["parameters"]
    lost = {key: parameters[key] for key in _ROOT_KEYWORDS if key in parameters}
    if isinstance(properties := parameters.get("properties"), dict):
        noted = {k: _property(v if isinstance(v, dict) else {}) for k, v in properties.items()}
        parameters = parameters | {"properties": noted}
        named = {key: properties[key] for key in _TAKEN_FOR_KEYWORDS if key in properties}
        if named and not keeps_any_property:
            lost["properties"] = named
    function = function | {"parameters": parameters}
    return _noted(function, "Its parameters' schema also has:", lost) if lost else function


def _property(schema: dict[str, Any]) -> dict[str, Any]:
    whole = {key: value for key, value in schema.items() if key != "description"}
    # gpt-oss's template fails on such a default, and like Gemma's lists only an enum of strings.
    has_odd_default = not isinstance(schema.get("default", ""), str)
    if drops_default := has_odd_default and ("enum" in schema or "oneOf" in schema):
        schema = {key: value for key, value in schema.items() if key != "default"}
    has_odd_enum = "enum" in schema and schema.get("type") != "string"
    if drops_default or has_odd_enum or _DROPPED.search(json.dumps(whole)):
        return _noted(schema, "Schema:", whole)
    return schema


def _noted(described: dict[str, Any], label: str, schema: dict[str, Any]) -> dict[str, Any]:
    note = f"{label} {json.dumps(schema, ensure_ascii=False)}"
    return described | {"description": f"{described.get('description') or ''} {note}".lstrip()}
