"""The three ways in which a request can ask for structured output."""

from typing import Any

from llm_gateway.dialects.base import Json
from llm_proto.errors import InvalidRequest

_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_GUIDED |= {
    "structural_tag": "structural_tag",
    "regex": "regex",
    "ebnf": "grammar",
}  # two of SGLang's
_WITH_SCHEMAS = [*_GUIDED, "structured_outputs", "response_format", "tools", "grammar"]
_WITH_SCHEMAS += ["text", "output_config", "output_format", "json_schema"]
_WRAPPER = {"name", "description", "strict"}  # what OpenAI's json_schema has beside the schema


def find_constraint(body: Json) -> tuple[str, Any]:
    """The field that has the constraint, and its value as `structured_outputs`, or None."""
    found = {
        name: {kind: body[name]} for name, kind in _GUIDED.items() if body.get(name) is not None
    }
    if body.get("structured_outputs") not in (None, {}):
        found["structured_outputs"] = body["structured_outputs"]
    format = _response_format(body.get("response_format"))
    has_schema = any(isinstance(given, dict) and "json" in given for given in found.values())
    if format and not (has_schema and format == {"json_object": True}):  # which a schema narrows
        found["response_format"] = format
    if len(found) > 1:
        first, second, *_ = found
        raise InvalidRequest(f"{first}: it cannot be combined with {second}.", first)
    return next(iter(found.items()), ("structured_outputs", None))


def may_have_schemas(body: Json) -> bool:
    """Whether a body of any dialect may have a schema. Even a short one can be slow to check."""
    items = body["input"] if isinstance(body.get("input"), list) else []  # as in Responses
    return any(map(body.get, _WITH_SCHEMAS)) or any(
        "tools" in item or "text" in item for item in items if isinstance(item, dict)
    )


def _response_format(format: Any) -> Json | None:
    match format:
        case None | {"type": "text"}:
            return None
        case {"type": "structural_tag"}:
            return {"structural_tag": format}
        case {"type": "json_object" | "json_schema" | "json"}:
            # OpenAI's spelling, llama.cpp's and Cohere's, and TGI's.
            inner = format.get("json_schema")
            given = inner if isinstance(inner, dict) and "schema" in inner else format
            schemas = (given.get(key) for key in ("schema", "json_schema", "value"))
            schema = next((schema for schema in schemas if schema is not None), None)
            is_wrapper = schema is inner and isinstance(inner, dict) and inner.keys() <= _WRAPPER
            if isinstance(schema, dict | str) and not is_wrapper:
                return {
                    "json": schema,
                    "strict": given.get("strict") or format.get("strict") or False,
                }
            if schema is None and format["type"] == "json_object":
                return {"json_object": True}
    raise InvalidRequest(
        "response_format: expected the type text, json_object, structural_tag, or json_schema "
        "with a schema.",
        "response_format",
    )
