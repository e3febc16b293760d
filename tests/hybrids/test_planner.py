"""The planner and the benchmarks count a hybrid's states."""

import json

import pytest

from llm_engine import LLM
from llm_engine.bench.workload import EngineWorkload
from llm_engine.execution.recurrent_state import StateLayout
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.partition import ModelPartition
from llm_engine.parallel.planning.profile import ModelProfile
from tests.models import FAMILIES
from tests.parallel.test_planner import FREE_WIRES, folder_of, loader_of, planned, rows

__all__ = ["folder_of", "loader_of", "planned", "rows"]

QWEN3_NEXT = {
    "architectures": ["Qwen3NextForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "max_position_embeddings": 8192,
    "num_experts": 16,  # of 512, so that it fits on one GPU
}
STATE = 36 * 4 * (32 * 128 * 128 + 3 * 8192)  # bytes: the delta rule's, and the convolution's
KV = 12 * 2 * 2 * 256 * 2  # bytes a token
CODESTRAL_MAMBA = {
    "architectures": ["Mamba2ForCausalLM"],
    "vocab_size": 32768,
    "hidden_size": 4096,
    "num_hidden_layers": 64,
}
MAMBA_STATE = 64 * 4 * (128 * 64 * 128 + 3 * (8192 + 2 * 8 * 128))
TWO_GPUS = "--gpu=H100", "--num-gpus=2", "-dp=1", "--input-len=1000", "--output-len=24"
MOST_STREAMS = "--max-num-seqs=4096", "--slo-tpot-ms=1e6", "--slo-ttft-ms=1e6"


def config_of(family):
    config = FAMILIES[family]()
    kind = type(config).__name__.removesuffix("Config").removesuffix("Text")
    return json.loads(config.to_json_string()) | {"architectures": [f"{kind}ForCausalLM"]}


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (config_of("nemotron-h-moe"), ParallelConfig(2, 4)),
        (config_of("jamba"), ParallelConfig(3, 2)),
        (config_of("mamba2"), ParallelConfig(4)),  # the first two ranks have the most heads
    ],
)
def test_each_stage_counts_what_its_fullest_rank_would_keep(loader_of, config, layout):
    partition = ModelPartition(loader := loader_of(config), layout)
    ranks = [loader.outline(partition.unconnected(rank)) for rank in range(layout.size)]
    for number, stage in enumerate(ModelProfile(loader).stages(layout)):
        own = ranks[number * layout.tensor :][: layout.tensor]
        assert stage.parameters >= max(rank.parameters for rank in own)
        assert stage.state_bytes == max(4 * sum(s.size for s in r.model.states) for r in own)


def test_a_stream_takes_two_states_beside_its_kv(rows):
    found = rows(QWEN3_NEXT, *TWO_GPUS, *MOST_STREAMS)
    for name, ranks in (("one rank", 1), ("tp2", 2)):
        pool = found[name]["kv_bytes"] * ranks
        assert found[name]["streams"] == pool // (2 * STATE + 1024 * KV)
        assert found[name]["kv_pool_tokens"] == (pool - 2 * STATE) // KV


def test_a_stream_that_drafts_takes_a_log_too(rows, loader_of):
    drafts = '--speculative-config={"method": "ngram", "num_speculative_tokens": 7}'
    row = rows(QWEN3_NEXT, *TWO_GPUS, *MOST_STREAMS, drafts)["one rank"]
    live = StateLayout(loader_of(QWEN3_NEXT).outline().model.states, 7).live_bytes
    assert live > 1.1 * STATE
    assert row["streams"] == pytest.approx(row["kv_bytes"] / (live + STATE + 1024 * KV), abs=1)


def test_a_model_with_no_kv_has_room_for_any_length(rows, capsys):
    row = rows(CODESTRAL_MAMBA, *TWO_GPUS, *MOST_STREAMS)["tp2"]
    assert (row["streams"], row["kv_pool_tokens"]) == (row["kv_bytes"] // MAMBA_STATE, None)
    assert " any " in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no room for the KV pool"):
        rows(CODESTRAL_MAMBA, "--gpu=H100", f"--kv-cache-memory-bytes={2 * MAMBA_STATE - 1}")


def test_a_decode_step_reads_and_writes_each_state(rows):
    slow = "--bandwidth-gbs=10", "--tflops=1e6", *FREE_WIRES
    one, more = (rows(CODESTRAL_MAMBA, *TWO_GPUS, *slow, f"--streams={n}") for n in (1, 11))
    for name, ranks in (("one rank", 1), ("tp2", 2)):
        longer = more[name]["decode_ms"] - one[name]["decode_ms"]
        assert longer == pytest.approx(1000 * 10 * 2 * MAMBA_STATE / ranks / 10e9, rel=0.002)


def test_it_leaves_out_what_the_engine_refuses(rows):
    gpus = "--gpu=H100", "--num-gpus=8"
    found = rows(QWEN3_NEXT, *gpus)
    assert "tp8" in found  # where four ranks have a copy of each KV head
    assert not any("dcp" in name for name in found)
    with pytest.raises(SystemExit, match="recurrent state cannot be divided"):
        rows(QWEN3_NEXT, *gpus, "-dcp=2")
    assert (
        max(row["tensor_parallel_size"] for row in rows(config_of("mamba2"), *gpus).values()) == 6
    )


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron-h-moe"])
def test_the_benchmarks_count_every_weight_and_each_state_twice(tiny, family):
    engine = LLM(tiny(family), dtype="float32", backend="reference")._engine
    model, workload = engine.executor.model, EngineWorkload(engine, 0)
    (one, _), (two, _) = (workload.decode_work(count, 9) for count in (1, 2))
    state, kv = sum(shape.size for shape in model.states), model.caches[0].shape.width
    assert two - one == 4 * (2 * state + 10 * kv)
    assert 2 * one - two == 4 * (model.parameters + model.head.matrix.parameters)
