"""The planner's counts equal the loader's, and its estimates equal arithmetic done apart."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from llm_engine.bench import cli, plan
from llm_engine.bench.limits import DeviceLimits
from llm_engine.models.loading import ModelLoader
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.partition import ModelPartition
from llm_engine.parallel.planning import machine
from llm_engine.parallel.planning.planner import best_parallel_config
from llm_engine.parallel.planning.profile import ModelProfile
from llm_engine.worker.survey import survey
from llm_gateway import cli as gateway_cli
from llm_gateway.fleet import planning
from llm_gateway.fleet.local import LocalProcess
from llm_gateway.settings import GatewaySettings
from llm_proto.cli import flags
from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings

GIB = 2**30
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
LAYER = 2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672  # its matrices
TABLE, NORMS = 128256 * 8192, 161 * 8192
KV = 80 * 2 * 8 * 128 * 2  # bytes a token
LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 163840,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
}
# Nine heads on three KV heads, a tied table, and no size that divides evenly.
UNEVEN = LLAMA_70B | {
    "vocab_size": 1001,
    "hidden_size": 144,
    "intermediate_size": 300,
    "num_hidden_layers": 5,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
FEW_EXPERTS = DEEPSEEK_V3 | {"n_routed_experts": 11, "num_hidden_layers": 5}
FEW_EXPERTS |= {"n_group": 1, "topk_group": 1}
BERT = UNEVEN | {"architectures": ["BertModel"], "hidden_act": "gelu"}
H100S = "--gpu=H100", "--num-gpus=8"
FREE_WIRES = "--link-gbs=1e9", "--link-latency-us=0"


@pytest.fixture
def folder_of(tmp_path_factory):
    def save(config):
        folder = tmp_path_factory.mktemp("config")
        (folder / "config.json").write_text(json.dumps(config))
        return str(folder)

    return save


@pytest.fixture
def loader_of(folder_of):
    return lambda config: ModelLoader(ModelFiles(folder_of(config)), EngineSettings())


@pytest.fixture
def planned(folder_of, tmp_path, monkeypatch):
    """Runs the command in this process, and gives its JSON."""
    monkeypatch.setattr(cli, "configure_logs", lambda: None)

    def run(model, *words):
        model, output = folder_of(model) if isinstance(model, dict) else model, tmp_path / "plan"
        monkeypatch.setattr(sys, "argv", ["", "plan", model, f"--output-json={output}", *words])
        cli.main()
        return json.loads(output.read_text())

    return run


@pytest.fixture
def rows(planned):
    return lambda *words: {row["layout"]: row for row in planned(*words)["estimates"]}


@pytest.fixture
def with_gpus(monkeypatch):
    """Only their properties can be read, so anything that would make a context raises."""

    def install(count, name="NVIDIA H100 80GB HBM3", memory=79 * GIB):
        found = SimpleNamespace(name=name, total_memory=memory)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found)

    return install


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (UNEVEN, ParallelConfig()),
        (UNEVEN, ParallelConfig(2, 3)),
        (UNEVEN, ParallelConfig(2, 1, 2)),
        (FEW_EXPERTS, ParallelConfig(3, 2)),
        (FEW_EXPERTS, ParallelConfig(4, 2, 2, True)),
    ],
)
def test_each_stage_counts_what_its_fullest_rank_would_load(loader_of, config, layout):
    shares = ModelPartition(loader := loader_of(config), layout)
    held = [loader.outline(shares.unconnected(rank)).parameters for rank in range(layout.size)]
    fullest = [max(held[first:][: layout.tensor]) for first in range(0, len(held), layout.tensor)]
    assert [stage.parameters for stage in ModelProfile(loader).stages(layout)] == fullest


def test_memory_of_llama_70b(rows, capsys):
    found = rows(LLAMA_70B, *H100S)
    assert 80 * LAYER + 2 * TABLE + NORMS == 70_553_706_496  # as published
    assert "one rank" not in found
    for name, ranks in (("tp4", 4), ("tp8", 8)):
        row = found[name]
        assert row["data_parallel_size"] == 8 // ranks
        assert row["weight_bytes"] == 2 * ((80 * LAYER + 2 * TABLE) // ranks + NORMS)
        assert row["kv_pool_tokens"] == row["kv_bytes"] // (KV // ranks)
        assert 0.85 < (row["weight_bytes"] + row["kv_bytes"]) / (79 * GIB) < 0.92
    assert "Estimates, not measurements" in capsys.readouterr().out


def test_speed_is_the_roofline(rows):
    slow = "--bandwidth-gbs=10", "--tflops=1", *FREE_WIRES  # so that nothing else counts
    one = rows(LLAMA_70B, *H100S, *slow, "--streams=1", "--input-len=1000", "--output-len=2")
    reading = 1000 * (2 * (80 * LAYER + TABLE) + 1001 * KV) / 10e9
    arithmetic = 1000 * 80 * 1000 * (2 * LAYER + 4 * 8192 * 500) / 1e12 + 2000 * TABLE / 10e9
    # A lone stream passes through the stages in turn, so only tensor parallelism speeds it up.
    for name, ranks in (("tp8", 8), ("tp2 pp4", 2), ("pp8", 1)):
        assert one[name]["tpot_ms"] == pytest.approx(reading / ranks, rel=0.002)
        assert one[name]["ttft_ms"] == pytest.approx(arithmetic / ranks, rel=0.002)
    many = rows(LLAMA_70B, *H100S, *slow, "--streams=1000", "--input-len=1", "--output-len=1")
    step = 1000 * 1000 * 2 * (80 * LAYER + TABLE) / 1e12
    assert many["tp8"]["decode_ms"] == pytest.approx(step / 8, rel=0.002)
    assert step / 8 < many["tp4 pp2"]["decode_ms"] < 1.02 * step / 8


def test_sums_between_nodes_take_the_network(rows):
    def decode(latency):
        flags = "--gpus-per-node=4", f"--network-latency-us={latency}", "--streams=1"
        flags += ("--no-batch-invariant",)  # or the method of a sum would go by the latency
        return {name: row["decode_ms"] for name, row in rows(LLAMA_70B, *H100S, *flags).items()}

    near, far = decode(0), decode(1000)
    assert far["tp4"] == near["tp4"]
    assert far["tp4 pp2"] - near["tp4 pp2"] == pytest.approx(1)
    # Two sums a layer, the embedding's and the logits, each in three rounds.
    assert far["tp8"] - near["tp8"] == pytest.approx(162 * 3)
    assert "tp5" not in far  # two nodes cannot share five ranks


def test_deepseek_v3(planned, loader_of):
    (whole,) = ModelProfile(loader_of(DEEPSEEK_V3)).stages(ParallelConfig())
    assert round(whole.parameters / 1e9) == 671  # as published, like the 37 below
    slow = "--bandwidth-gbs=1", "--memory=2000GiB", "--streams=1", "--input-len=1"
    (row,) = planned(DEEPSEEK_V3, "--gpu=H200", *slow)["estimates"]
    assert round(row["decode_ms"] / 1000 / 2) == 37

    found = planned(DEEPSEEK_V3, "--gpu=H200", "--num-gpus=16", "-tp=8", "-pp=2")["estimates"]
    pools = {row["layout"]: row["kv_pool_tokens"] for row in found}
    assert pools["tp8 pp2 dcp4"] == pytest.approx(4 * pools["tp8 pp2"], abs=4)
    assert "tp8 pp2 ep" in pools
    assert {row["nnodes"] for row in found} == {2}


def test_the_best_has_most_throughput_within_the_bounds(planned):
    loose, tight = (planned(LLAMA_8B, *H100S, f"--slo-tpot-ms={ms}") for ms in (50, 4))
    assert (loose["best"]["data_parallel_size"], loose["best"]["tensor_parallel_size"]) == (8, 1)
    assert tight["best"]["tensor_parallel_size"] > 1  # one GPU takes 4.5 ms to read the weights
    met = [row for row in tight["estimates"] if row["tpot_ms"] <= 4 and row["ttft_ms"] <= 2000]
    assert 0 < len(met) < len(tight["estimates"])
    assert tight["estimates"][: len(met)] == sorted(met, key=lambda row: -row["tokens_per_second"])
    assert [row for row in tight["estimates"] if row["meets_slos"]] == met
    best = loose["estimates"][0]
    one_more = f"--streams={best['streams'] + 8}", "-tp=1", "-pp=1"
    assert not planned(LLAMA_8B, *H100S, *one_more)["estimates"][0]["meets_slos"]
    assert not tight["notes"]
    (note,) = planned(LLAMA_8B, *H100S, "--slo-tpot-ms=0.1")["notes"]
    assert "No layout is estimated to meet" in note


def test_a_context_too_long_for_any_pool_is_cut_unless_it_was_asked_for(planned):
    config, gpus = LLAMA_70B | {"max_position_embeddings": 2**20}, ("--gpu=H100", "--num-gpus=4")
    found = planned(config, *gpus)
    assert found["max_model_len"] == found["estimates"][0]["kv_pool_tokens"] < 2**20
    assert "No layout has room" in found["notes"][0]
    with pytest.raises(SystemExit, match=f"holds about {found['max_model_len']:,} tokens"):
        planned(config, *gpus, f"--max-model-len={2**20}")


def test_it_leaves_out_what_the_engine_refuses(rows):
    for flag in ("--scheduling-policy=slo", '--speculative-config={"method":"eagle","model":"m"}'):
        assert {
            row["pipeline_parallel_size"] for row in rows(LLAMA_70B, *H100S, flag).values()
        } == {1}
    found = rows(UNEVEN, "--gpu=H100", "--num-gpus=12", "--gpus-per-node=12").values()
    assert max(row["tensor_parallel_size"] for row in found) == 9
    assert max(row["pipeline_parallel_size"] for row in found) == 5
    assert not any(row["enable_expert_parallel"] for row in found)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpu=L4 --num-gpus=4", "the weights take 131.4 GiB"),
        ("--gpu=T1000", "not one of A10, "),
        ("--gpu=H100 --num-gpus=12", "Nodes of 8 cannot have 12"),
        ("--gpu=H100 --cores=2", "either GPUs or cores"),
        ("--device=cpu --num-gpus=2", "name one"),
        ("--gpu=H100 --num-gpus=8 -tp=16", "No layout with these sizes"),
        ("--gpu=H100 --num-gpus=8 --streams=99999", "No layout runs 99,999 streams"),
        ("--gpu=H100 --input-len=8192", "the context length is 8,192"),
        ("--gpu=H100 --parallel=auto -pp=1", "chooses --pipeline-parallel-size itself"),
    ],
)
def test_it_says_why_there_is_no_plan(planned, words, message):
    with pytest.raises(SystemExit, match=message):
        planned(LLAMA_70B, *words.split())


def test_cores_share_the_measured_bandwidth(rows, monkeypatch):
    limits = iter([DeviceLimits(8e9, 1e12), DeviceLimits(10e9, 2e12)])  # of one core, and of two
    monkeypatch.setattr(plan, "measure_limits", lambda backend: next(limits))
    monkeypatch.setattr(plan, "usable_cores", lambda: 2)
    flags = "--cores=2", "--threads=1", "--streams=1", "--memory=64GiB", "--input-len=1"
    found = rows(LLAMA_8B, *flags, "--output-len=2")
    read = 2 * (8_030_261_248 - 128256 * 4096)
    for name, bandwidth in (("one rank", 8e9), ("pp2", 8e9), ("tp2", 10e9)):
        assert found[name]["decode_ms"] == pytest.approx(1000 * read / bandwidth, rel=0.002)


def test_auto_for_one_worker(loader_of, with_gpus, monkeypatch):
    large, on_gpus = loader_of(LLAMA_70B), EngineSettings(backend="cuda", parallel="auto")
    with_gpus(4)
    assert best_parallel_config(large, on_gpus) == ParallelConfig(4)
    assert best_parallel_config(large, EngineSettings(device="cuda:2")) == ParallelConfig(2)
    assert best_parallel_config(loader_of(BERT), on_gpus) == ParallelConfig()
    with_gpus(4, "NVIDIA L4", 22 * GIB)
    with pytest.raises(SetupError, match="No layout fits on 4 x NVIDIA L4"):
        best_parallel_config(large, on_gpus)
    with pytest.raises(SetupError, match="either it or the sizes"):
        best_parallel_config(large, EngineSettings(parallel="auto", pipeline_parallel_size=2))

    small = loader_of(LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 1000})
    monkeypatch.setattr(machine, "usable_cores", lambda: 2)
    assert (
        best_parallel_config(small, EngineSettings(device="cpu")) == ParallelConfig()
    )  # threads cost less
    assert best_parallel_config(small, EngineSettings(device="cpu", threads=1)) == ParallelConfig(2)


@pytest.mark.parametrize(
    ("name", "bandwidth", "has_nvlink"),
    [
        ("NVIDIA A100-SXM4-40GB", 1555, True),
        ("NVIDIA A100 80GB PCIe", 2039, False),
        ("NVIDIA L4", 300, False),
        ("NVIDIA GeForce RTX 4090", 864, False),
    ],
)
def test_gpus_are_known_by_their_drivers_names(with_gpus, name, bandwidth, has_nvlink):
    with_gpus(2, name)
    found = machine.detect(EngineSettings(backend="cuda"))
    assert found.rates.bytes_per_second == pytest.approx(0.85e9 * bandwidth)
    assert (found.link.bytes_per_second > 100e9) == has_nvlink


@pytest.fixture
def commands(monkeypatch):
    """The parallel flags of the workers that a gateway would start."""
    monkeypatch.setattr(LocalProcess, "start", lambda self: None)

    def start(models, **values):
        values |= {"parallel": "auto", "models": [{"model": model} for model in models]}
        local = gateway_cli._start_workers(values, flags.build(GatewaySettings, values))
        wanted = "parallel", "--device"
        return [
            " ".join(
                w for w in worker.process._command if w[:2] == "--" and any(map(w.count, wanted))
            )
            for worker in local.workers
        ]

    return start


def test_a_gateway_takes_the_best_plan(commands, planned, folder_of, with_gpus, monkeypatch):
    def ask(model, options):
        return planned(model, "--no-measure", "--backend=cuda", *options)

    def workers(count, more=""):
        size = f"--data-parallel-size={count}"
        return [f"{size} {more}{' ' * bool(more)}--data-parallel-rank={i}" for i in range(count)]

    def ask_engine(configs):
        return [survey(each.root, replace(each.engine, backend="cuda")) for each in configs]

    with_gpus(8)
    monkeypatch.setattr(planning, "ask_planner", ask)
    monkeypatch.setattr("llm_gateway.fleet.survey.ask_engine", ask_engine)
    large, small, tp = folder_of(LLAMA_70B), folder_of(LLAMA_8B), "--tensor-parallel-size"
    assert commands([large]) == workers(2, f"{tp}=4")
    assert commands([large], data_parallel_size=1) == workers(1, f"{tp}=8")
    assert commands([large], slo_tpot_ms=12) == workers(1, f"{tp}=8")
    assert commands([large], prefill_workers=2, decode_workers=2) == workers(4, f"{tp}=2")
    halves = workers(1, f"--device=cuda:0 {tp}=4") + workers(4, "--device=cuda:4")
    assert commands([large, small]) == halves
    assert commands([folder_of(BERT)]) == workers(8)
    with pytest.raises(SetupError, match="chooses --tensor-parallel-size itself"):
        commands([large], tensor_parallel_size=1)


def test_a_gateway_runs_the_planner_and_passes_on_its_errors(commands, folder_of):
    model = folder_of(BERT)  # the quickest to plan for
    assert commands([model], device="cpu") == [
        "--data-parallel-size=1 --device=cpu --data-parallel-rank=0"
    ]
    with pytest.raises(SetupError, match=r"^--parallel auto: --streams: expected int >= 1"):
        planning.ask_planner(model, ["--streams=0"])
