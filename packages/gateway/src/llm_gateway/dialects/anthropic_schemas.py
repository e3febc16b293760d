"""Definitions of the tools that Anthropic predefines and the client runs.

Claude was trained on them, so a request has only their type. Any other model needs a schema.
"""

from llm_gateway.dialects.base import Json

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_HELP = (
    "view shows the file or folder at path, or the lines from and to in view_range. create writes "
    "file_text to path. str_replace replaces the one occurrence of old_str with new_str. insert "
    "adds {} after line insert_line."
)
_FILE_FIELDS = {
    "path": _TEXT,
    "view_range": {"type": "array", "items": _INTEGER},
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _INTEGER,
}


def predefined(kind: object) -> Json | None:
    """The `description` and `input_schema` of a type of tool, if this server knows them."""
    match kind:
        case "bash_20241022" | "bash_20250124":
            about = "Run a command in a bash shell that keeps its state, or restart the shell."
            return _tool(about, {"command": _TEXT, "restart": {"type": "boolean"}}, [])
        case "text_editor_20241022" | "text_editor_20250124":
            return _editor("new_str", can_undo=True)
        case "text_editor_20250429":
            return _editor("new_str")
        case "text_editor_20250728":
            return _editor("insert_text")
        case "memory_20250818":
            about = (
                "Keep notes between conversations, in files under /memories. Look there before "
                f"you start a task. {_FILE_HELP.format('insert_text')} delete removes path. "
                "rename moves old_path to new_path."
            )
            fields = _command("delete", "rename") | _FILE_FIELDS
            fields |= dict.fromkeys(["insert_text", "old_path", "new_path"], _TEXT)
            return _tool(about, fields, ["command"])
    return None


def _editor(inserted: str, can_undo: bool = False) -> Json:
    about = f"Read and edit files. {_FILE_HELP.format(inserted)}"
    about += " undo_edit takes back the last edit of path." * can_undo
    fields = _command(*["undo_edit"] * can_undo) | _FILE_FIELDS | {inserted: _TEXT}
    return _tool(about, fields, ["command", "path"])


def _command(*more: str) -> Json:
    return {"command": {"type": "string", "enum": [*_FILE_COMMANDS, *more]}}


def _tool(description: str, properties: Json, required: list[str]) -> Json:
    schema = {"type": "object", "properties": properties, "required": required}
    return {"description": description, "input_schema": schema}
