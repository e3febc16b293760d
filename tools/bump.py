"""Raise packages' versions, and every pin on them: `tools/bump.py minor llm-engine llm-text`.

Pins are exact, so a package that pins a bumped one changes too, and gets at least a patch release.
In each changelog, the section "Unreleased" takes the new version's name.
"""

import argparse
import re
import sys
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path

PARTS = ("major", "minor", "patch")
LABEL = "+throughline"  # public indexes refuse such a version, so none can satisfy our pins
UNRELEASED = "## Unreleased\n"
_PIN = re.compile(rf"([\w-]+)(\[[\w,]+\])?==[\d.]+{re.escape(LABEL)}")


@dataclass(frozen=True)
class Package:
    """A package of the workspace, and those of ours that it pins."""

    folder: Path
    version: str  # without the label
    pins: frozenset[str]

    @property
    def changelog(self) -> Path:
        return self.folder / "CHANGELOG.md"


def read_packages(root: Path) -> dict[str, Package]:
    """The workspace's members and its root, by name."""
    members = tomllib.loads(_read(root / "pyproject.toml"))["tool"]["uv"]["workspace"]["members"]
    packages = {}
    for folder in [root, *(path for pattern in members for path in sorted(root.glob(pattern)))]:
        project = tomllib.loads(text := _read(folder / "pyproject.toml"))["project"]
        pins = frozenset(pin[1] for pin in _PIN.finditer(text))
        packages[project["name"]] = Package(folder, project["version"].removesuffix(LABEL), pins)
    return packages


def new_versions(
    packages: Mapping[str, Package], names: Collection[str], part: str
) -> dict[str, str]:
    versions: dict[str, str] = {}
    for name in TopologicalSorter({n: p.pins for n, p in packages.items()}).static_order():
        if name in names or packages[name].pins & versions.keys():
            numbers = [*map(int, packages[name].version.split("."))]
            place = PARTS.index(part if name in names else "patch")
            raised = [*numbers[:place], numbers[place] + 1, 0, 0]
            versions[name] = ".".join(map(str, raised[:3]))
    return versions


def write_versions(
    root: Path, packages: Mapping[str, Package], versions: Mapping[str, str]
) -> None:
    def repin(pin: re.Match[str]) -> str:
        version = versions.get(pin[1])
        return f"{pin[1]}{pin[2] or ''}=={version}{LABEL}" if version else pin[0]

    projects = [package.folder / "pyproject.toml" for package in packages.values()]
    for path in [*projects, *root.glob("docs/*.md")]:
        _write(path, _PIN.sub(repin, _read(path)))
    for name, version in versions.items():
        package = packages[name]
        old, new = (f'\nversion = "{each}{LABEL}"' for each in (package.version, version))
        _write(path := package.folder / "pyproject.toml", _read(path).replace(old, new))
        if package.folder != root:
            needs = " and ".join(f"`{n}` {v}" for n, v in versions.items() if n in package.pins)
            _write(package.changelog, _released(_read(package.changelog), version, needs))


def _released(changelog: str, version: str, needs: str) -> str:
    if UNRELEASED in changelog:
        return changelog.replace(UNRELEASED, f"## {version}\n")
    return changelog.replace("\n## ", f"\n## {version}\n\n- Needs {needs}.\n\n## ", 1)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _write(path: Path, text: str) -> None:
    if text != _read(path):
        path.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("names", nargs="+", metavar="package")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parent.parent)
    args = parser.parse_args()
    packages = read_packages(args.root)
    for name in args.names:
        if (package := packages.get(name)) is None:
            sys.exit(f"There is no package {name!r}. Choose among {', '.join(packages)}.")
        if package.folder != args.root and UNRELEASED not in _read(package.changelog):
            sys.exit(f"First say what has changed, under '## Unreleased' in {package.changelog}.")
    versions = new_versions(packages, args.names, args.part)
    write_versions(args.root, packages, versions)
    for name, version in versions.items():
        print(f"{name} {packages[name].version} -> {version}")


if __name__ == "__main__":
    main()
