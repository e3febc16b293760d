"""Reads a `--config` file. A value means what the same text would mean after its flag."""

import difflib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from llm_proto.errors import SetupError

_NULL = "tag:yaml.org,2002:null"


def read_config(path: Path, types: Mapping[str, type | None]) -> dict[str, Any]:
    """Read values by field name. `types` gives each field's type of single value, if it has one."""
    try:
        data = path.expanduser().read_bytes()
        with suppress(ValueError):  # YAML would misread JSON's tabs, exponents and escapes
            data = yaml.safe_dump(json.loads(data)).encode()
        loader = yaml.SafeLoader(data)
        return _values(loader, loader.get_single_node(), types)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SetupError(f"Cannot read the config file {path}: {error}") from None
    except SetupError as error:
        raise SetupError(f"The config file {path} {error}") from None


def _values(
    loader: yaml.SafeLoader, root: yaml.Node | None, types: Mapping[str, type | None]
) -> dict[str, Any]:
    if root is None or root.tag == _NULL:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise SetupError("must map the names of flags to their values, as in port: 8000.")
    own = [_name(key) for key, _ in root.value]
    if twice := [name for name in own if own.count(name) > 1 or f"no_{name}" in own]:
        raise SetupError(f"sets {twice[0].replace('_', '-')} twice.")
    loader.flatten_mapping(root)
    values, unknown = {}, []
    for key, node in root.value:
        if (name := _name(key)) in types:
            values[name] = _value(loader, node, types[name])
        elif name.startswith("no_") and name[3:] in types:
            negated = _value(loader, node, bool)
            values[name[3:]] = not negated if isinstance(negated, bool) else negated
        else:
            close = difflib.get_close_matches(name, types, 1, 0.8)
            hint = f" (did you mean {close[0].replace('_', '-')}?)" if close else ""
            unknown.append(f"{key.value}{hint}")
    if unknown:
        raise SetupError(f"has unknown keys: {', '.join(unknown)}.")
    return values


def _name(key: yaml.Node) -> str:
    return str(key.value).strip().removeprefix("--").replace("-", "_")


def _value(loader: yaml.SafeLoader, node: yaml.Node, kind: type | None) -> Any:
    """Read a node as its field's type. YAML would make 0123 the number 83, and 1e9 a string."""
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item, kind) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and node.tag != _NULL:
        if kind is str:
            return node.value
        if kind is bool:
            return loader.bool_values.get(node.value.lower(), node.value)
        if kind in (int, float):
            with suppress(ValueError):
                return kind(node.value)
            with suppress(ValueError):
                return int(number) if (number := float(node.value)).is_integer() else number
    return loader.construct_object(node, deep=True)
