"""The scripts in tools/benchmarks start, and their harness times and compares rightly."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
BENCHMARKS = sorted((TOOLS / "benchmarks").glob("*.py"))
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(TOOLS / "benchmarks")
    from harness.client import RequestFailed, Stream
    from harness.rounds import alternate, compare


@pytest.mark.parametrize(
    "script", [*BENCHMARKS, TOOLS / "chaos.py", TOOLS / "soak.py"], ids=lambda path: path.stem
)
def test_a_script_imports_and_prints_its_help(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.path", [str(script.parent), *sys.path])
    monkeypatch.setattr("sys.argv", [script.name, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(script), run_name="__main__")
    assert f"usage: {script.name}" in capsys.readouterr().out


def test_no_benchmark_shadows_a_module():
    """A script's folder comes first on its path."""
    assert BENCHMARKS
    assert [script.name for script in BENCHMARKS if find_spec(script.stem)] == []


@pytest.mark.parametrize(
    ("swap", "figures"), [(False, [(0, 2, 4), (1, 3, 5)]), (True, [(0, 3, 4), (1, 2, 5)])]
)
def test_sides_take_turns_and_keep_their_own_figures(swap, figures):
    clock = iter(range(6))
    assert alternate([clock.__next__] * 2, 3, swap=swap) == figures


def test_ratios_are_taken_within_each_round():
    """The ratio of the medians would be 2."""
    line = compare([3, 4, 30], [1, 8, 2], "s")
    assert line == "4.0 against 2.0 s; median ratio 3.00, from 0.50 to 15.00"


def test_a_stream_is_read_whole_or_fails(scripted):
    def stream(**script):
        url = f"http://{scripted('one two three', **script).address}/v1/completions"
        return Stream(url, {"prompt": [1, 2]})

    reply = stream().read()
    assert (reply.text, reply.prompt_tokens) == ("one two three", 2)
    with pytest.raises(RequestFailed):
        stream(fails=True).read()
