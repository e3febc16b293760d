"""Command-line flags and config-file keys, derived from groups of settings."""

import argparse
import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from llm_proto.cli.config_file import read_config
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings, Settings
from llm_proto.validation.fields import field_types, pick_fields

S = TypeVar("S", bound=Settings)


class _AddModel(argparse.Action):
    """`--add-model`. It puts by the settings of a model that came before it, to start afresh."""

    def __call__(self, parser: Any, args: argparse.Namespace, model: Any, flag: Any = None) -> None:
        args.added = [*args.added, (_given(args, args.of_a_model), model)]
        for name in args.of_a_model:
            setattr(args, name, None)


def add_flags(
    parser: argparse.ArgumentParser, groups: dict[str, type], of_a_model: Sequence[type] = ()
) -> None:
    """Add `--config`, a flag for each setting under its group's title, and an engine's model.

    With groups `of_a_model`, the command takes several models, and each may have its own of those.
    """
    names = [name for group in of_a_model for name in field_types(group)]
    parser.set_defaults(of_a_model=names, added=[])
    if EngineSettings in groups.values():
        parser.add_argument(
            "model",
            nargs="*" if of_a_model else "?",
            default=argparse.SUPPRESS,
            help="A Hugging Face hub name, or a folder.",
        )
        parser.add_argument("--model", dest="model", default=argparse.SUPPRESS, help="The same.")
    if of_a_model:
        text = "One more model. The flags after it, up to the next --add-model, are its own."
        parser.add_argument("--add-model", action=_AddModel, metavar="MODEL", help=text)
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="A YAML or JSON file of flags; flags win."
    )
    for title, settings in groups.items():
        group = parser.add_argument_group(title)
        for field in dataclasses.fields(settings):
            kind = field_types(settings)[field.name]
            text = get_args(kind)[-1]
            if field.default not in (None, ()):
                shown = field.default if isinstance(field.default, tuple) else [field.default]
                text += f" Default: {' '.join(map(str, shown))}."
            short = [name for part in get_args(kind) if isinstance(part, tuple) for name in part]
            group.add_argument(*short, _flag(field.name), help=text, **_flag_options(kind))


def add_version(parser: argparse.ArgumentParser, package: str) -> None:
    """Add `--version`, which prints that of the command's package."""
    parser.add_argument("--version", action="version", version=f"{package} {version(package)}")


def read_values(args: argparse.Namespace, groups: Sequence[type]) -> dict[str, Any]:
    """Collect the settings that the user gave, by field name.

    A command of several models gets `models`: for each, its `model` and its own settings.
    """
    known: dict[str, type | None] = {"model": str}
    known |= {name: _value_type(kind) for g in groups for name, kind in field_types(g).items()}
    values = read_config(args.config, known, args.of_a_model) if args.config else {}
    shared, *own = [*(before for before, _ in args.added), _given(args, args.of_a_model)]
    values |= _given(args, known.keys() - args.of_a_model) | shared
    models = [values.get("model")]
    if args.of_a_model:
        named = values.get("model") or []
        listed = [{"model": each} for each in (named if isinstance(named, list) else [named])]
        added = [its | {"model": model} for (_, model), its in zip(args.added, own, strict=True)]
        values["models"] = [*(listed or values.get("models", [])), *added]
        models = [entry["model"] for entry in values["models"]]
    if EngineSettings in groups and not (models and all(isinstance(m, str) for m in models)):
        raise SetupError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    return values


def _given(args: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    return {k: v for k, v in vars(args).items() if k in names and v is not None}


def build(settings: type[S], values: dict[str, Any]) -> S:
    given = pick_fields(settings, values)
    for field in dataclasses.fields(settings):
        if isinstance(field.default, tuple) and field.name in given:
            given[field.name] = _as_list(given[field.name])
    try:
        return settings(**given)
    except SetupError as error:
        raise SetupError(re.sub(r"^\w+", lambda name: _flag(name[0]), str(error))) from None


def to_flags(settings: Settings) -> Iterator[str]:
    """Yield the flags that give another process the same settings."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value == field.default:
            continue
        if isinstance(value, bool):
            yield _flag(field.name if value else f"no_{field.name}")
        else:
            yield f"{_flag(field.name)}={value}"


def _as_list(value: Any) -> Any:
    """Make a list of one value, or of a JSON array in one string, as vLLM writes some lists."""
    values = [value] if isinstance(value, str | int | float) else value
    match values:
        case [str(text)] if text.startswith('["'):
            with suppress(ValueError):
                return json.loads(text)
    return values


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag_options(kind: Any) -> dict[str, Any]:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return {"choices": parts}
    if origin is tuple:
        return {"action": "extend", "nargs": "+", **_flag_options(parts[0])}
    if origin in (Annotated, UnionType) or NoneType in parts:
        return _flag_options(parts[0])
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {"metavar": "JSON"}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": kind, "metavar": "TEXT" if kind is str else "N"}


def _value_type(kind: Any) -> type | None:
    match _flag_options(kind):
        case {"type": type() as single}:
            return single
        case {"choices": [first, *_]}:
            return type(first)
        case {"action": argparse.BooleanOptionalAction}:
            return bool
    return None
