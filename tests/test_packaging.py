"""What the packages declare. tools/check_install.py builds and installs them."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent
MEMBERS = [ROOT / "proto", *sorted(file.parent for file in ROOT.glob("packages/*/pyproject.toml"))]


def project_in(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def requirements_of(folder):
    project = project_in(folder)
    lists = project["dependencies"], *project.get("optional-dependencies", {}).values()
    return [Requirement(line) for lines in lists for line in lines]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_no_public_index_can_satisfy_a_dependency_on_one_of_ours():
    versions = {project["name"]: project["version"] for project in map(project_in, MEMBERS)}
    assert all(Version(version).local for version in versions.values())
    ours = [
        requirement
        for folder in [ROOT, *MEMBERS]
        for requirement in requirements_of(folder)
        if canonicalize_name(requirement.name) in versions
    ]
    assert ours
    for requirement in ours:
        assert str(requirement.specifier) == f"=={versions[requirement.name]}"


def test_each_package_declares_what_it_imports():
    providers, undeclared = packages_distributions(), []
    for folder in MEMBERS:
        declared = {project_in(folder)["name"], *(each.name for each in requirements_of(folder))}
        modules = {name for file in folder.glob("src/**/*.py") for name in imports_of(file)}
        undeclared += [
            (folder.name, module)
            for module in modules - sys.stdlib_module_names
            if declared.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
        ]
    assert not undeclared


@pytest.mark.parametrize("folder", MEMBERS, ids=lambda folder: folder.name)
def test_each_package_has_the_licence(folder):
    assert project_in(folder)["license"] == "Apache-2.0"
    assert (folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_no_allowed_protobuf_is_older_than_the_generated_code():
    """The runtime refuses code from a later compiler, even by a patch release."""
    gateway = ROOT / "packages/gateway"
    [code] = gateway.glob("src/**/*_pb2.py")
    generated = re.search(r"Protobuf Python Version: (.+)", code.read_text())[1]
    [allowed] = (each.specifier for each in requirements_of(gateway) if each.name == "protobuf")
    [least] = (bound.version for bound in allowed if bound.operator == ">=")
    assert Version(least) >= Version(generated)
