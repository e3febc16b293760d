"""Parses the file of `--api-key-file`: named keys, with their limits.

A mistake can put a secret anywhere in it. So errors give lines, and quote nothing from the file.
"""

import json
import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import yaml

from llm_gateway.service.callers import KeyLimits
from llm_gateway.settings import MAX_KEY_NAME
from llm_proto.cli.config_file import field_name, is_null, typed_value, yaml_problem
from llm_proto.errors import SetupError
from llm_proto.validation.fields import field_types

MAX_KEYS = 4096
_MAX_LIMIT = 10**15  # the counts are floats
_NAME = re.compile(r"\w[\w .@+'-]*")
_SECRET = re.compile(r"[!-~]+")
_FIELDS = ("key", *field_types(KeyLimits))
_FORM = "expected a name with its fields, as in alice: {key: SECRET, max_concurrency: 4}."


@dataclass(frozen=True)
class NamedKey:
    """One entry of the file."""

    name: str
    secret: str = field(repr=False)
    limits: KeyLimits
    line: int


def parse_keys(data: bytes) -> list[NamedKey]:
    """Parse YAML or JSON. The message of a `SetupError` starts with the place of the fault."""
    with suppress(ValueError, RecursionError):  # JSON is YAML, but for its tabs
        json.loads(data)
        data = data.replace(b"\t", b" ")
    try:
        loader = yaml.SafeLoader(data)
        root = _root(loader)
        if root is None or is_null(root):
            return []
        if not isinstance(root, yaml.MappingNode):
            raise _fault(root, _FORM)
        if len(root.value) > MAX_KEYS:
            raise _fault(root.value[MAX_KEYS][0], f"a file has at most {MAX_KEYS:,} keys.")
        keys = [_named_key(loader, *entry) for entry in root.value]
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(yaml_problem(error)) from None
    _check_distinct("name", ((key.name, key.line) for key in keys))
    _check_distinct("key", ((key.secret, key.line) for key in keys))
    secrets = {key.secret for key in keys}
    if shown := [key.line for key in keys if key.name in secrets]:
        raise SetupError(f"line {shown[0]}: names are shown in the log, so none may be a key.")
    return keys


def _root(loader: yaml.SafeLoader) -> yaml.Node | None:
    try:
        return loader.get_single_node()
    except (ValueError, OverflowError):  # PyYAML's, for a number past the last code point
        raise SetupError(f"line {loader.line + 1}: an escape stands for no character.") from None


def _named_key(loader: yaml.SafeLoader, title: yaml.Node, entry: yaml.Node) -> NamedKey:
    if not isinstance(title, yaml.ScalarNode) or not isinstance(entry, yaml.MappingNode):
        raise _fault(title, _FORM)
    if not _NAME.fullmatch(name := title.value.strip()) or len(name) > MAX_KEY_NAME:
        raise _fault(title, f"a name is up to {MAX_KEY_NAME} letters, digits, spaces and .@+'-_")
    _check_distinct("field", ((field_name(label), _line(label)) for label, _ in entry.value))
    loader.flatten_mapping(entry)
    # What `<<` has merged in comes first, and must not count as set twice when it is merged again.
    entry.value = list({field_name(pair[0]): pair for pair in entry.value}.values())
    if unknown := [label for label, _ in entry.value if field_name(label) not in _FIELDS]:
        raise _fault(unknown[0], f"an unknown field. The fields are {', '.join(_FIELDS)}.")
    given = {field_name(label): node for label, node in entry.value if not is_null(node)}
    if "key" not in given:
        raise _fault(title, "this name has no key.")
    secret = _secret(given.pop("key"))
    limits = {limit: _limit(loader, limit, node) for limit, node in given.items()}
    return NamedKey(name, secret, KeyLimits(**limits), _line(title))


def _secret(node: yaml.Node) -> str:
    secret = node.value.strip() if isinstance(node, yaml.ScalarNode) else ""
    if not _SECRET.fullmatch(secret):
        raise _fault(node, "a key is one word of ASCII, in quotes if it starts with a sign.")
    if secret.startswith("$"):  # or anyone could guess it
        raise _fault(node, "a key may not start with $. Variables are not expanded here.")
    return secret


def _limit(loader: yaml.SafeLoader, name: str, node: yaml.Node) -> int:
    # PyYAML's, for a bad date or a value that belies its tag.
    with suppress(ValueError, LookupError, AttributeError):
        if type(limit := typed_value(loader, node, int)) is int and 1 <= limit <= _MAX_LIMIT:
            return limit
    raise _fault(node, f"{name} is a whole number from 1, such as 1000. Leave it out for no limit.")


def _check_distinct(what: str, values: Iterable[tuple[Hashable, int]]) -> None:
    lines: dict[Hashable, int] = {}
    for value, line in values:
        if value in lines:
            raise SetupError(f"line {line}: the same {what} as at line {lines[value]}.")
        lines[value] = line


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _fault(node: yaml.Node, cause: str) -> SetupError:
    return SetupError(f"line {_line(node)}: {cause}")
