"""tools/gpu-check: how it runs jobs, and that its comparisons notice a wrong kernel."""

import gzip
import json
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from tests import devices

TOOLS = Path(__file__).parents[2] / "tools"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(TOOLS)
    from gpu_check import environment, figures, plan, runner
    from gpu_check.plan import Job, Need, Stage
    from gpu_check.processes import is_running
    from gpu_check.results import Results

needs_the_emulator = pytest.mark.skipif(devices.CUDA != "emulated", reason="no emulated GPU")
PRELUDE = "import os, signal, subprocess, sys, time\nfrom gpu_check.figures import *\n"
PROBE = """
    is_carried = "TRITON_PTXAS_PATH" in os.environ
    report("card", card="X1", gpus=1, gigabytes=20, has_safe_ptxas=is_carried)
"""


def job(name, code="", seconds=600, **options):
    return Job(name, ("-c", PRELUDE + textwrap.dedent(code)), seconds, **options)


def read(folder):
    """All the lines, and each job's status."""
    lines = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    return lines, {line["job"]: line["status"] for line in lines if "status" in line}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "WHEELS", tmp_path)
    monkeypatch.setattr(runner, "find_sanitizer", lambda: None)
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)

    def run(*stages, probe=PROBE, to_compile=()):
        (out := tmp_path / "out").mkdir()
        runner.JobRunner(Results(out), tmp_path, False, 1).run(
            stages, to_compile, job("probe", probe)
        )
        return read(out)

    return run


def test_a_failure_hides_neither_earlier_figures_nor_later_jobs(run, tmp_path):
    raises = "with attempt('first'): 1 / 0\nreport('second')"
    jobs = (
        job("plain", "report('speed', output_tokens_per_second=10)"),
        job("crashes", "report('before'); os.kill(os.getpid(), signal.SIGKILL)"),
        job("wrong", "report('value', ok=False)"),
        job("raises", raises),
        job("half", "report('speed', output_tokens_per_second=5)", plain="plain"),
    )
    lines, statuses = run(Stage("stage", jobs))
    assert list(statuses.values()) == ["ok", "ok", "failed", "failed", "failed", "ok"]
    assert {"before", "second"} <= {line.get("figure") for line in lines}
    assert [line["of_plain"] for line in lines if "of_plain" in line] == [0.5]
    assert {line["card"] for line in lines} == {"X1"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"results.jsonl", "log.txt"}
    assert "[raises] ZeroDivisionError" in (tmp_path / "out/log.txt").read_text()


def test_what_a_machine_lacks_is_not_run_and_has_not_failed(run):
    jobs = [job(need.name, "exit(1)", needs=(need,)) for need in Need]
    jobs += [job("large", "exit(1)", gigabytes=21), job("small", gigabytes=19)]
    lines, statuses = run(Stage("stage", tuple(jobs)))
    assert [name for name in statuses if statuses[name] != "not run"] == ["probe", "small"]
    assert {need.value for need in Need} < {line.get("reason") for line in lines}


def test_nothing_runs_after_a_failed_smoke_stage(run):
    smoke, later = plan.select(["smoke", "race"])
    _, statuses = run(replace(smoke, jobs=(job("smoke", "report('value', ok=False)"),)), later)
    assert list(statuses.values()) == ["ok", "failed", "not run", "not run"]


def test_a_hung_job_ends_with_all_that_it_started_and_leaves_the_next_its_time(run, monkeypatch):
    """Its children are in its group, in a group of their own as ranks are, and orphaned."""
    hangs = """
        sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
        kinds = {"env": {}}, {"process_group": 0}, {"start_new_session": True}
        pids = [subprocess.Popen(sleep, **kind).pid for kind in kinds]
        pids.append(int(subprocess.getoutput("setsid sleep 600 >/dev/null 2>&1 & echo $!")))
        report("children", pids=[os.getpid(), *pids])
        time.sleep(600)
    """
    clock, figure = [0], Results.figure

    def pass_its_limit(self, stage, job, values):
        figure(self, stage, job, values)
        clock[0] += (600 + plan.SECOND_PROBE.seconds + 100) * ("pids" in values)

    monkeypatch.setattr(Results, "figure", pass_its_limit)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    lines, statuses = run(Stage("stage", (job("hangs", hangs, 100), job("next"))))
    assert statuses == {"probe": "ok", "hangs": "out of time", "next": "ok"}
    (pids,) = [line["pids"] for line in lines if "pids" in line]
    assert [is_running(pid) for pid in pids] == [False] * 5


@pytest.mark.parametrize("loads", [True, False])
def test_the_carried_ptxas_is_used_once_its_code_has_run(run, tmp_path, loads):
    (tmp_path / "ptxas.gz").write_bytes(gzip.compress(b"#!/bin/sh\necho 13.4"))
    code = "report('ptxas', version=subprocess.getoutput('${TRITON_PTXAS_PATH:-echo own}'))"
    jobs = (
        job("usual", code),
        job("own", code, keeps_own_ptxas=True),
        job("quantized", needs=(Need.SAFE_PTXAS,)),
    )
    lines, statuses = run(Stage("stage", jobs), probe=f"{PROBE}    exit(is_carried > {loads})")
    versions = [line["version"] for line in lines if "version" in line]
    assert versions == ["13.4" if loads else "own", "own"]
    assert statuses["quantized"] == ("ok" if loads else "not run")


def test_idle_cores_compile_later_jobs_with_no_gpu(run, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(4))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4")
    note = str(tmp_path / "compiled")
    seen = "repr([sys.argv[1], os.getenv('CUDA_VISIBLE_DEVICES')])"
    later = job("later", f"report('of no card'); os.symlink({seen}, {note!r})")
    first = job("first", f"while not os.path.islink({note!r}): time.sleep(0.01)")
    probe = PROBE.replace("gpus=1", "gpus=1, can_compile_ahead=True")
    lines, _ = run(Stage("stage", (first,)), probe=probe, to_compile=[later])
    assert {line["job"] for line in lines} == {"probe", "first"}
    assert str(Path(note).readlink()) == "['--compile-ahead', '']"


@pytest.mark.parametrize(
    ("says", "status"), [("1 error", "failed"), ("Error: Device not supported", "not run")]
)
def test_the_memory_checker_has_the_last_word(run, tmp_path, monkeypatch, says, status):
    (checker := tmp_path / "checker").write_text(f"#!/bin/sh\necho {says}; exit 1")
    checker.chmod(0o755)
    monkeypatch.setattr(runner, "find_sanitizer", lambda: str(checker))
    assert run(Stage("memory", (job("job", needs=(Need.SANITIZER,)),)))[1]["job"] == status


def test_a_flood_of_output_keeps_its_start_and_its_end(run, tmp_path):
    run(Stage("stage", (job("flood", "for i in range(5000): print(i, 'x' * 1000)"),)))
    log = (tmp_path / "out/log.txt").read_text()
    assert ("] 0 x" in log, "] 4999 x" in log, len(log) < 2**19) == (True, True, True)


@pytest.mark.parametrize("group", plan.GROUPS)
def test_a_group_fits_in_ten_minutes(group):
    seconds = sum(stage.seconds for stage in plan.select([group]))
    assert plan.PROBE.seconds + plan.SECOND_PROBE.seconds + seconds <= 570


def test_torchs_private_fp8_product_takes_the_arguments_that_it_is_given():
    from gpu_check.card import SCALED_MM

    names = {argument.name for argument in SCALED_MM.default._schema.arguments}
    assert {"mat2", "scale_a", "scale_b", "out_dtype"} <= names


def test_tuning_runs_only_when_it_is_named():
    assert "tiles" not in {stage.name for stage in plan.select([])}
    assert [stage.name for stage in plan.select(["tune"])] == ["candidates", "tiles"]


def gpu_check(*arguments):
    command = [sys.executable, TOOLS / "gpu-check", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_mistaken_name_is_told_the_right_ones():
    assert "there are: basics, parts, extras, families, tune, smoke" in gpu_check("smok").stderr
    assert "there are: two layers" in gpu_check("smoke", "--only=three").stderr


@pytest.mark.cuda
@needs_the_emulator
def test_with_no_gpu_it_says_so_and_runs_nothing(tmp_path):
    done = gpu_check("--out", tmp_path)
    assert (done.returncode, done.stdout.count("cannot use the device")) == (1, 1)
    first, *others = read(tmp_path)[1].values()
    assert (first, set(others)) == ("failed", {"not run"})


@pytest.mark.cuda
@needs_the_emulator
def test_a_rehearsal_gives_figures(tmp_path):
    done = gpu_check("--rehearse", "kernels", "--only=sampler", "--out", tmp_path)
    assert done.returncode == 0, done.stdout
    times = [line for line in read(tmp_path)[0] if line.get("microseconds", 0) > 0]
    assert [line["card"] for line in times] == ["emulated GPU"] * 4


@pytest.mark.cuda
@needs_the_emulator
class TestAWrongKernelIsNoticed:
    @pytest.fixture
    def card(self):
        from gpu_check.card import emulated_card

        return emulated_card()

    @pytest.fixture
    def spoil(self, monkeypatch):
        """Has `change` see the result of each call of an op."""
        from llm_engine.backends.cuda import CudaBackend

        def spoil(op, change):
            right = getattr(CudaBackend, op)
            monkeypatch.setattr(CudaBackend, op, lambda *given: change(right(*given)))

        return spoil

    @pytest.fixture
    def passed(self, capsys):
        def since_the_last_call():
            found = filter(None, map(figures.parse, capsys.readouterr().out.splitlines()))
            return {figure["figure"]: figure["ok"] for figure in found}

        return since_the_last_call

    def test_by_the_smoke_stage(self, card, spoil, passed):
        from gpu_check import smoke

        spoil("attention", lambda out: out.mul_(0.5) if len(out) == 1 else out)
        smoke.run(card)
        found = passed()
        assert (found["eager, prefill"], found["eager, decode"]) == (True, False)
        assert (found["in graphs, prefill"], found["in graphs, decode"]) == (True, False)

    def test_by_the_promise_stage(self, card, spoil, passed):
        from gpu_check.engines import started
        from gpu_check.promise import compare_bits

        error = 0  # a layer binds its ops when it is built, so the op is replaced before that
        spoil("attention", lambda out: out.mul_(1 + error * (len(out) == 4)))
        with started(card, "llama-8b", 1, enforce_eager=True) as engine:
            compare_bits(card, engine, is_promised=True)
            assert list(passed().values()) == [True]
            error = 2**-7
            compare_bits(card, engine, is_promised=True)
            assert list(passed().values()) == [False]

    def test_by_tuning_which_keeps_the_fastest_of_the_others(
        self, card, spoil, passed, monkeypatch, tmp_path
    ):
        from gpu_check import tune

        from llm_engine.backends.cuda import tiles

        def tile_of(backend):
            return backend.tiles.choose("dense", 1, 1)

        shape = tune.shapes_of_8b(card)["down"]
        spoil("linear", lambda out: out + (tile_of(trial.backend) == wrong))
        (trial,) = tune._products(card, "dense", None, shape, is_timed=True)
        slow, fast, wrong = (tiles.Tile(16, 64, stages=stages) for stages in (3, 4, 5))
        monkeypatch.setattr(tune, "time_launches", lambda *_: 1 / tile_of(trial.backend).stages)
        assert tune.fastest(card, replace(trial, tiles=[slow, fast])) == fast
        assert list(passed().values()) == [True]
        assert tune.fastest(card, replace(trial, tiles=[slow, fast, wrong])) == fast
        assert list(passed().values()) == [False]

        tune.write_table(path := tmp_path / "tiles.json", tiles.read_table())
        assert path.read_text() == tiles.TILES_PATH.read_text()

    @pytest.mark.parametrize("spoilt", [(), (2,), range(99)], ids=["never", "once", "always"])
    def test_by_the_race_stage(self, card, spoil, passed, spoilt):
        from gpu_check import race

        from llm_engine.backends.quantized import Coding

        calls = iter(range(99))

        def change(out):
            out[0, 0] += (8 + out[0, 0].abs()) * (next(calls) in spoilt)  # too much to round away
            return out

        spoil("linear", change)
        for name in ("down", "gate and up"):
            calls = iter(range(99))
            race.check_products(card, name, Coding.INT4, race.shapes_of_8b(card)[name])
        assert list(passed().values()) == [not spoilt] * 2
