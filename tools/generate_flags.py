"""Write docs/flags.md from the commands' settings, or with --check, fail if it is out of date."""

import argparse
import dataclasses
import functools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from llm_proto.cli import flags
from llm_proto.settings import EngineSettings, TelemetrySettings

PAGE = Path(__file__).resolve().parent.parent / "docs/flags.md"
DISTRIBUTIONS = "llm-gateway", "llm-engine", "llm-kvstore"
# Any other section is named after the commands that have its flags.
TITLES: dict[type, str] = {EngineSettings: "Engine", TelemetrySettings: "Telemetry"}
VALUES = {"N": "number", "TEXT": "text"}
INTRODUCTION = """\
<!-- Written by tools/generate_flags.py. To change a row, change its setting, and run that. -->

# Flags

`MODEL` is a Hugging Face hub name or a folder, and may also be given as `--model`. A flag that is
on or off has a `--no-` form, and one with `...` takes several values. Each program has `--version`.

Every command takes `--config FILE`, in YAML or JSON. Its keys are the flags' names, and the command
line wins.

```yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
max-model-len: 4096
enable-prefix-caching: false
served-model-name: [smol]
```

`gateway serve` and `batch` take [several models](several-models.md). Each may have its own flags,
after `--add-model MODEL` or under `models` in the file.

A gateway passes the engine's flags on to the workers that it starts; with `--worker`, give them to
`engine-worker`. The offline `LLM` takes them as keywords, such as `max_model_len=4096`.
"""


class Command(NamedTuple):
    """A command's parser, and the settings classes that its flags come from."""

    parser: argparse.ArgumentParser
    groups: list[type]


@dataclasses.dataclass
class Flag:
    """A flag, its section's title if that is fixed, and the commands that take it."""

    action: argparse.Action
    title: str | None
    commands: list[str] = dataclasses.field(default_factory=list)


@functools.cache
def find_commands() -> dict[str, Command]:
    """Finds every command, by running each installed script until it would read its arguments."""
    with (
        mock.patch.object(flags, "add_flags", wraps=flags.add_flags) as added,
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", side_effect=SystemExit),
    ):
        for name in DISTRIBUTIONS:
            for script in distribution(name).entry_points.select(group="console_scripts"):
                with suppress(SystemExit):
                    script.load()()
    calls = (call.args[:2] for call in added.call_args_list)
    return {parser.prog: Command(parser, list(groups.values())) for parser, groups in calls}


def find_sections(commands: dict[str, Command]) -> dict[str, list[Flag]]:
    """Sorts the flags into sections. An inherited setting is one field, and so is listed once."""
    found: dict[dataclasses.Field[Any], Flag] = {}
    for name, (parser, groups) in commands.items():
        actions = {action.dest: action for action in parser._actions}
        for group in groups:
            for field in dataclasses.fields(group):
                flag = found.setdefault(field, Flag(actions[field.name], TITLES.get(group)))
                flag.commands.append(name)
    shared = Counter(tuple(flag.commands) for flag in found.values())
    sections = defaultdict(list)
    for flag in found.values():
        if shared[tuple(flag.commands)] > 1:
            sections[flag.title or title_of(flag.commands)].append(flag)
        else:  # too few for a section
            for name in flag.commands:
                sections[name].append(Flag(flag.action, None, [name]))
    return sections


def title_of(commands: list[str]) -> str:
    """Names a section after its commands, such as `gateway serve and batch`."""
    program = commands[0].split()[0]
    *others, last = [commands[0], *(name.removeprefix(f"{program} ") for name in commands[1:])]
    return f"{', '.join(others)} and {last}" if others else last


def row(action: argparse.Action) -> str:
    names = [name for name in reversed(action.option_strings) if not name.startswith("--no-")]
    meaning, _, default = str(action.help).partition("Default: ")
    default = {"True.": "on", "False.": "off"}.get(default, default.removesuffix("."))
    value = VALUES.get(str(action.metavar), action.metavar or "")
    if action.choices:
        value = ", ".join(f"`{choice}`" for choice in action.choices)
        default = f"`{default}`" if default in action.choices else default
        meaning = re.sub(rf"(^|\. )({'|'.join(action.choices)}) ", r"\1`\2` ", meaning)
    flag, more = ", ".join(f"`{name}`" for name in names), " ..." if action.nargs == "+" else ""
    return f"| {flag} | {value}{more} | {as_markdown(default)} | {as_markdown(meaning.strip())} |"


def as_markdown(text: str) -> str:
    code = r"`[^`]*`|(--[a-z-]+|\b[A-Z]+_[A-Z_]+\b|\{.*\}|<\w+>|\*|\w+://[^ ]*\w)"
    return re.sub(code, lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def link(title: str) -> str:
    return f"[{title}](#{title.lower().replace(',', '').replace(' ', '-')})"


def lines(commands: dict[str, Command]) -> Iterator[str]:
    sections, titles = find_sections(commands), []
    yield from (INTRODUCTION, "| Command | Purpose | Flags |", "| --- | --- | --- |")
    for name, (parser, groups) in commands.items():
        own = [title for title, its in sections.items() if name in its[0].commands]
        own.sort(key=lambda title: len(sections[title][0].commands))
        titles += own
        usage = f"{name} MODEL" if EngineSettings in groups else name
        purpose = as_markdown(str(parser.description))
        yield f"| `{usage}` | {purpose} | {'; '.join(map(link, own))} |"
    for title in dict.fromkeys(titles):
        yield f"\n## {title}\n\n| Flag | Value | Default | Meaning |\n| --- | --- | --- | --- |"
        yield from (row(flag.action) for flag in sections[title])


def render() -> str:
    return "\n".join(lines(find_commands())) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        PAGE.write_text(render(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != render():
        sys.exit("docs/flags.md is out of date. Run `uv run tools/generate_flags.py`.")


if __name__ == "__main__":
    main()
