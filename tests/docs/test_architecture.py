"""The modules and classes that the architecture page names are there."""

import re

from tests.docs.markdown import PAGES, ROOT

PAGE = PAGES["docs/architecture.md"]
SOURCES = [*ROOT.glob("packages/*/src"), ROOT / "proto/src"]


def test_its_modules_exist():
    modules = [span for span in PAGE.code_spans if re.fullmatch(r"[\w/]+\.py", span)]
    files = "\n".join(f"/{path.relative_to(ROOT)}" for s in SOURCES for path in s.rglob("*.py"))
    ours = [module for module in modules if not module.startswith("tests/")]
    assert len(ours) > 30
    assert [module for module in ours if f"/{module}" not in files] == []


def test_its_classes_exist():
    named = {match[0] for span in PAGE.code_spans if (match := re.match(r"[A-Z]\w+", span))}
    code = "".join(path.read_text() for source in SOURCES for path in source.rglob("*.py"))
    assert len(named) > 30
    assert named - set(re.findall(r"^(?:class )?([A-Z]\w+)", code, re.MULTILINE)) == set()
