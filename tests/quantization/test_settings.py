"""What --quantization and --kv-cache-dtype accept, and the figures that follow them."""

import json

import pytest
import torch
from structlog.testing import capture_logs

from llm_engine import LLM, SetupError
from llm_engine.backends import contract
from llm_engine.backends.quantized import Coding
from llm_engine.backends.registry import create_backend
from llm_engine.bench.plan import plan
from llm_engine.bench.settings import PlanSettings
from llm_engine.bench.workload import EngineWorkload
from llm_engine.models.loading import ModelLoader
from llm_engine.models.quantization.rounding import ONLINE_QUANTIZERS
from llm_engine.parallel.control.group import disagreement
from llm_engine.parallel.node import Node
from llm_engine.parallel.processes import RankLaunchArgs
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.parallel.test_planner import DEEPSEEK_V3, KV, LAYER, LLAMA_70B, NORMS, TABLE
from tests.quantization.writers import PUBLISHED, copy_published, save_aligned

PLAIN = {"backend": "reference", "speculative_config": "none"}
AWQ = {"quantization_config": {"quant_method": "awq", "group_size": 128}}
# Of the aligned Llama, and of a layer of the committed AWQ checkpoint.
MATRICES, TABLES = 2 * 96 * (2 * 96 + 2 * 32 + 3 * 192), 2 * 301 * 96


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    return save_aligned("llama", tmp_path_factory.mktemp("aligned"))


def loader_of(folder, **settings):
    return ModelLoader(ModelFiles(str(folder)), EngineSettings(**settings))


def loaded(folder, **settings):
    """The engine, and what it logs of itself."""
    with capture_logs() as logs:
        engine = LLM(folder, **PLAIN | settings)._engine
    return engine, next(line for line in logs if line["event"] == "model loaded")


@pytest.mark.parametrize(
    ("folder", "names"),
    [
        ("awq", ["awq", "awq_marlin"]),
        ("gptqmodel-v1", ["gptq", "gptq_marlin"]),
        ("llmcompressor-act-order", ["compressed-tensors"]),
    ],
)
def test_vllms_names_are_taken_where_they_match(folder, names):
    for name in [None, *names]:
        assert loader_of(PUBLISHED / folder, quantization=name).quantization.name == names[0]


def test_fp8_names_a_format_and_a_rounding(tiny, edited):
    stored = edited(quantization_config={"quant_method": "fp8"})
    assert loader_of(stored, quantization="fp8").quantization.quantizer is None
    assert loader_of(tiny(), quantization="fp8").quantization.quantizer.coding is Coding.FP8


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"quantization": "int3"}, "'int3' is not one of int8, int4, fp8"),
        ({}, {"quantization": "awq_marlin"}, "names no quantized weights. Use int8"),
        (AWQ, {"quantization": "gptq"}, "already quantized, in awq. Leave the flag out"),
        (AWQ, {"quantization": "int8"}, "already quantized"),
        (AWQ, {"quantization": "fp8"}, "already quantized"),
        (AWQ, {"model_impl": "transformers"}, r"\(awq\) do not work with a model that transf"),
        ({"architectures": ["OlmoForCausalLM"]}, {"quantization": "int8"}, "transformers runs"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(edited, changes, settings, message):
    with pytest.raises(SetupError, match=message):
        loader_of(edited(**changes), **settings)


@pytest.mark.parametrize(
    ("name", "nearest"), [("awq-moe", Coding.INT4), ("autogptq-8-bits-gpt2", Coding.INT8)]
)
def test_random_weights_for_a_quantized_config_are_rounded_alike(tmp_path, name, nearest):
    copy_published(name, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    engine, line = loaded(tmp_path, load_format="dummy")
    assert engine.executor.model.decoder.blocks[0].attention.qkv.matrix.stored.coding is nearest
    assert line["quantization"] == nearest.value


def test_the_log_and_the_fingerprint_follow_both_formats(aligned):
    kinds = [(None, "auto"), ("int8", "auto"), ("fp8", "auto"), (None, "fp8"), ("fp8", "fp8")]
    found = [loaded(aligned, quantization=name, kv_cache_dtype=kv) for name, kv in kinds]
    prints = [engine.scheduler.fingerprint for engine, _ in found]
    assert len(set(prints)) == len(kinds)
    assert loaded(aligned, kv_cache_dtype="fp8_e4m3")[0].scheduler.fingerprint == prints[3]
    (_, plain), (_, rounded) = found[0], found[-1]
    assert (plain["quantization"], plain["kv_cache_dtype"]) == ("none", "float16")
    assert (rounded["quantization"], rounded["kv_cache_dtype"]) == ("fp8", "fp8")
    rows = 2 * (160 + 96 + 384 + 96)  # each gets a scale, as do those of the tables
    saved = plain["weight_bytes"] - rounded["weight_bytes"]
    assert saved == MATRICES + TABLES - 4 * (rows + 2 * 301)


@pytest.mark.parametrize("flag", ["quantization", "kv_cache_dtype"])
def test_ranks_must_agree_on_them(flag):
    first, other = (
        RankLaunchArgs("m", EngineSettings(**own), Node(), 0) for own in ({}, {flag: "fp8"})
    )
    assert f"in --{flag.replace('_', '-')}:" in disagreement("Rank 1", other.terms, first.terms)


@pytest.mark.parametrize(("share", "remedy"), [(0.7, "int8"), (0.5, "int4"), (0.2, None)])
def test_the_finest_rounding_that_fits_is_suggested(aligned, monkeypatch, share, remedy):
    monkeypatch.setattr(contract, "free_host_memory", lambda: int(share * 2 * (MATRICES + TABLES)))
    with pytest.raises(SetupError, match=r"the weights take .* as float16") as refusal:
        LLM(aligned, **PLAIN)
    if remedy is None:
        assert "--quantization" not in str(refusal.value)
    else:
        assert f"Use --quantization {remedy}, or" in str(refusal.value)
        LLM(aligned, quantization=remedy, **PLAIN, max_model_len=64)


def test_a_published_checkpoint_needs_the_memory_of_its_files():
    needs, loader = [], loader_of(PUBLISHED / "awq", backend="reference")
    loader.load(create_backend(EngineSettings(backend="reference"), torch.float16), needs.append)
    size = (PUBLISHED / "awq" / "model.safetensors").stat().st_size
    assert 0.9 * size < needs[0].size < size
    assert (needs[0].quantization, needs[0].quantized_sizes()) == ("awq", {})


def test_a_step_reads_the_packed_bytes(tmp_path):
    copy_published("awq-moe", tmp_path)
    engine, _ = loaded(tmp_path, kv_cache_dtype="fp8")
    packed = 64 * (64 + 64 + 64) + 2 * 3 * 64 * 64  # two of three experts
    plain = 64 * (3 + 264)  # the router and the head
    size = packed * (1 / 2 + 5 / 32) + 2 * plain + 10 * 64  # a scale and a zero for each 32
    assert EngineWorkload(engine, 0).decode_work(1, 9)[0] == size


@pytest.fixture
def planned(tmp_path):
    def row(config, layout, gpu="H100", **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        bench = PlanSettings(gpu=gpu, num_gpus=8, streams=8, bandwidth_gbs=10)
        rows = plan(str(tmp_path), EngineSettings(**settings), bench, ())["estimates"]
        return next(row for row in rows if row["layout"] == layout)

    return row


@pytest.mark.parametrize(
    ("changes", "name", "matrix", "table"),
    [({}, "int4", ONLINE_QUANTIZERS["int4"].bits / 8, 1), (AWQ, None, (4 + 24 / 128) / 8, 2)],
)
def test_the_planner_counts_quantized_weights(planned, changes, name, matrix, table):
    row = planned(LLAMA_70B | changes, "one rank", quantization=name, kv_cache_dtype="fp8")
    assert row["weight_bytes"] == 80 * LAYER * matrix + 2 * TABLE * table + 2 * NORMS
    assert row["kv_pool_tokens"] == row["kv_bytes"] // (KV // 2)
    reading = 80 * LAYER * matrix + TABLE * table + 1152 * KV // 2
    assert row["decode_ms"] == pytest.approx(1000 * reading / 10e9, rel=0.002)


def test_the_planner_fits_deepseek_in_fp8_on_one_node(planned):
    stored = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    row = planned(DEEPSEEK_V3 | stored, "tp8", "H200", max_model_len=8192)
    assert 671e9 < 8 * row["weight_bytes"] < 1.05 * 671e9
    with pytest.raises(SetupError, match="No layout fits"):
        planned(DEEPSEEK_V3, "tp8", "H200", max_model_len=8192)
