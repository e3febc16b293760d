"""The three ways in which a request can ask for structured output."""

from typing import Any

from llm_gateway.dialects.base import Json
from llm_proto.errors import InvalidRequest

_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_GUIDED |= {"structural_tag": "structural_tag"}
_WITH_SCHEMAS = ["guided_json", "structural_tag", "structured_outputs", "response_format", "tools"]
_WITH_SCHEMAS += ["text", "output_config", "output_format", "json_schema"]


def find_constraint(body: Json) -> tuple[str, Any]:
    """The field that has the constraint, and its value as `structured_outputs`, or None."""
    found = {
        name: {kind: body[name]} for name, kind in _GUIDED.items() if body.get(name) is not None
    }
    if body.get("structured_outputs") not in (None, {}):
        found["structured_outputs"] = body["structured_outputs"]
    if format := _response_format(body.get("response_format")):
        found["response_format"] = format
    if len(found) > 1:
        first, second, *_ = found
        raise InvalidRequest(f"{first}: it cannot be combined with {second}.", first)
    return next(iter(found.items()), ("structured_outputs", None))


def may_have_schemas(body: Json) -> bool:
    """Whether a body of any dialect may have a schema. Even a short one can be slow to check."""
    return any(map(body.get, _WITH_SCHEMAS))


def _response_format(format: Any) -> Json | None:
    match format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:  # llama.cpp's
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "structural_tag"}:
            return {"structural_tag": format}
    raise InvalidRequest(
        "response_format: expected the type text, json_object, structural_tag, or json_schema "
        "with a schema.",
        "response_format",
    )
