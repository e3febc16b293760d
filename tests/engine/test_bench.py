import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from llm_engine import LLM, SamplingParams
from llm_engine.bench import cli, limits
from llm_engine.bench.limits import DeviceLimits
from llm_engine.bench.steps import ridge, saturation
from llm_engine.bench.workload import EngineWorkload
from llm_engine.models.loading import ModelLoader
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings


def bench(*arguments):
    command = [sys.executable, "-m", "llm_engine.bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def config_only(tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny("qwen3") / "config.json").read_text())
    return tmp_path


@pytest.mark.parametrize(
    ("command", "requests"),
    [("latency --batch-size=3 --num-iters=2 --num-iters-warmup=1", 6), ("throughput", 1000)],
)
def test_a_benchmark_needs_only_a_config(config_only, command, requests, monkeypatch, capsys):
    """The limits are measured on small matrices here, and at their full size for the plot."""

    def measure_briefly(backend, matrices):
        monkeypatch.setattr(backend, "free_memory", lambda: 2**22)
        return limits.measure_limits(backend, matrices)

    monkeypatch.setattr("llm_engine.bench.workload.measure_limits", measure_briefly)
    monkeypatch.setattr(limits, "_SECONDS", 0.05)
    monkeypatch.setattr(cli, "configure_logs", lambda: None)
    path = config_only / "out.json"
    flags = "--load-format=dummy", "--input-len=5", "--output-len=4", "--output-json", path
    words = "engine-bench", *command.split(), config_only, *flags
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    cli.main()
    results = json.loads(path.read_text())
    assert (results["num_requests"], results["total_num_tokens"]) == (requests, requests * 9)
    assert len(results.get("latencies", [])) == 2 * command.startswith("latency")
    assert results["limit_share"] >= max(results["bandwidth_share"], results["flops_share"]) * 0.999
    assert f"{results['output_tokens_per_second']:,.1f}" in capsys.readouterr().out


def test_a_workload_that_would_be_cut_short_is_refused(config_only):
    done = bench("throughput", config_only, "--load-format=dummy")
    assert "1,152 tokens, but the context length or the KV pool allows 1,024" in done.stderr


def test_steps_with_drafts_are_refused(config_only):
    done = bench("steps", config_only, "--load-format=dummy", "--speculative-config=ngram")
    assert "steps times plain steps" in done.stderr


def test_steps_are_plotted_as_far_as_the_pool_allows(config_only):
    path, image = config_only / "out.json", config_only / "steps.png"
    flags = "--load-format=dummy", "--num-gpu-blocks-override=12", "--input-len=20"
    sizes = "--batch-sizes", 4, 1, 64
    done = bench("steps", config_only, *flags, *sizes, "--output-json", path, "--plot", image)
    one, four = json.loads(path.read_text())["steps"]
    assert (one["batch_size"], four["batch_size"]) == (1, 4)
    assert four["arithmetic_ms"] == pytest.approx(4 * one["arithmetic_ms"])
    assert f"{four['step_ms']:,.2f}" in done.stdout
    assert "64 sequences of 20 tokens cannot" in done.stderr
    assert image.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("runs_ahead", [True, False])
def test_only_steps_of_the_whole_batch_decoding_are_timed(tiny, runs_ahead):
    engine = LLM(
        tiny(), max_num_seqs=3, max_num_batched_tokens=16, speculative_config="none"
    )._engine
    engine.scheduler.policy.runs_ahead = lambda plan: runs_ahead  # slo does not, in long steps
    workload, params = EngineWorkload(engine, 0), SamplingParams(max_tokens=None)
    steps = workload.decode(3, 40, params, 5)
    (_, none), (_, one) = workload.decode_work(1, 40), workload.decode_work(1, 41)
    assert np.diff([step.flops for step in steps]).tolist() == [3 * (one - none)] * 4
    assert workload.decode(4, 40, params, 5) == []
    assert not engine.busy


def test_the_limit_of_arithmetic_is_that_of_the_models_own_format(tiny, monkeypatch):
    workload, multiplied = (
        EngineWorkload(LLM(tiny(), backend="cpu", quantization="int8")._engine, 0),
        [],
    )

    def rate(backend, work):
        """On this device, quantized products reach 5 FLOP/s, and all else next to nothing."""
        multiplied.clear()
        work()
        for x, matrix in multiplied:
            if matrix.format == workload._model.head.matrix.format:
                return 5 / (2 * len(x) * matrix.parameters)
        return 1e-20

    monkeypatch.setattr(limits, "_rate", rate)
    monkeypatch.setattr(workload.backend, "free_memory", lambda: 2**22)
    monkeypatch.setattr(workload.backend, "linear", lambda *both: multiplied.append(both))
    assert workload.limits().flops_per_second == pytest.approx(5)


def test_the_ridge_and_the_saturation_point():
    # The weights take 100 s to read, a sequence's KV 1 s, and its arithmetic 6 s or 0.6 s.
    assert ridge((202, 60), (204, 120), DeviceLimits(2, 10)) == 20
    assert ridge((202, 60), (204, 120), DeviceLimits(2, 100)) is None
    assert saturation([1, 2, 4, 8], [10, 89, 91, 100]) == 4
    assert saturation([1, 2, 4, 8], [10, 20, 40, 80]) is None


def test_the_least_work_is_counted_from_the_steps(tiny):
    engine = LLM(tiny("qwen2-sliding"), dtype="float32")._engine
    run = EngineWorkload(engine, 0).run(2, 50, SamplingParams(max_tokens=2))
    body, head = 3 * 72 * (160 + 96 + 300), 72 * 301
    windowed_pairs = sum(min(i + 1, 37) for i in range(50))
    assert run.step_flops.tolist() == [
        2 * (2 * (50 * body + head) + 4 * 96 * (50 * 51 // 2 + 2 * windowed_pairs)),
        2 * (2 * (body + head) + 4 * 96 * (51 + 2 * 37)),
    ]
    assert run.step_bytes[1] == 4 * (body + head + 2 * 64 * (51 + 2 * 37))
    assert run.least_seconds(DeviceLimits(1, np.inf)) == run.step_bytes.sum()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-8b", 8_030_261_248),
        ("llama-1b", 1_235_814_400),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("deepseek-v2-lite", 15_706_484_224),
    ],
)
def test_the_configs_have_the_sizes_of_the_real_models(pytestconfig, name, parameters):
    folder = pytestconfig.rootpath / "configs" / name
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    ours = ModelLoader(ModelFiles(str(folder)), EngineSettings()).outline().parameters
    assert ours == theirs.num_parameters() == parameters
