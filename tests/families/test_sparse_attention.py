"""What DeepSeek V3.2 and GLM-5 have beyond their logits, which `test_models.py` compares."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from structlog.testing import capture_logs

from llm_engine import LLM, SetupError
from llm_engine.backends.cpu import CpuBackend
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.models.base import find_model
from llm_engine.models.loading import ModelLoader
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.partition import ModelPartition
from llm_engine.parallel.planning.profile import ModelProfile
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.engine.test_same_tokens import PARAMS, PROMPTS, bits, run
from tests.families.test_config_keys import PROMPT, ours, store, theirs
from tests.families.test_deepseek import config_of
from tests.models import SPARSE
from tests.parallel.ranks import assert_alike, started
from tests.parallel.test_layouts import GREEDY
from tests.quantization import writers

# The defaults of transformers are the published sizes.
DEEPSEEK_V32 = transformers.DeepseekV32Config, {"architectures": ["DeepseekV32ForCausalLM"]}
GLM_52 = {"architectures": ["GlmMoeDsaForCausalLM"], "index_topk_freq": 4}
GLM_52 = transformers.GlmMoeDsaConfig, GLM_52 | {"index_skip_topk_offset": 3}


@pytest.mark.parametrize("family", SPARSE)
def test_attention_is_dense_up_to_index_topk_and_sparse_from_there(tiny, edited, family):
    sparse, dense = ours(tiny(family)), ours(edited(family=family, index_topk=len(PROMPT)))
    assert torch.equal(sparse[:37], dense[:37])
    assert (sparse[37:] != dense[37:]).all()
    assert (sparse - dense).abs().max() > 0.1


@pytest.mark.parametrize("family", SPARSE)
def test_in_16_bits_it_equals_transformers_with_the_same_choices(edited, monkeypatch, family):
    """Where two scores all but tie, rounding may choose either. So experts count little here."""
    folder, choices = edited(family=family, routed_scaling_factor=0.01), []
    choose = CpuBackend.choose_positions

    def noted(*arguments):
        choices.append(choose(*arguments))
        return choices[-1]

    monkeypatch.setattr(CpuBackend, "choose_positions", noted)
    llm = LLM(folder, enforce_eager=True, speculative_config="none")
    (result,) = run(llm, PROMPTS[0], PARAMS[3])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prefills, differences = (each for each in choices if len(each) == len(PROMPTS[0])), []

    def replaced(indexer, inputs, exact):
        chosen = next(prefills)
        pairs = zip(chosen.tolist(), exact[0].tolist(), strict=True)
        differences.extend(len({*a} - {*b}) for a, b in pairs)
        return chosen[None]

    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):
            module.register_forward_hook(replaced)
    ids = torch.tensor(PROMPTS[0])
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    got = [e[t].logprob for e, t in zip(result.prompt_logprobs[1:], PROMPTS[0][1:], strict=True)]
    assert got == pytest.approx(expected.tolist(), abs=0.05)
    assert max(differences) <= 1
    assert sum(differences) < 0.1 * len(differences)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_where_all_scores_tie_the_first_positions_are_chosen(edited, backend):
    def zeros(tensors):
        return {name: t * 0 for name, t in tensors.items() if "weights_proj" in name}

    folder = store(edited(family="deepseek3.2", index_topk=9), zeros)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    first = torch.arange(9).where(torch.arange(9) <= torch.arange(len(PROMPT))[:, None], -1)
    for layer in model.model.layers:
        layer.self_attn.indexer.register_forward_hook(lambda *_: first[None].int())
    ids = torch.tensor(PROMPT)
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    torch.testing.assert_close(ours(folder, backend=backend), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"kv_cache_dtype": "fp8"}, {"quantization": "int4"}])
def test_no_chunking_or_number_of_threads_changes_a_bit(tiny, settings):
    plain = LLM(tiny("glm5"), threads=1, speculative_config="none", enforce_eager=True, **settings)
    alone = bits(run(plain, prompt, p)[0] for prompt, p in zip(PROMPTS, PARAMS, strict=True))
    llm = LLM(tiny("glm5"), threads=3, max_num_batched_tokens=23, **settings)
    assert bits(run(llm)) == alone
    cached = run(llm)
    assert (bits(cached), cached[0].num_cached_tokens) == (alone, 240)


@pytest.mark.parametrize("family", SPARSE)
def test_fp8_in_blocks_with_the_head_weights_left_as_they_are(tmp_path, family):
    """As they are published."""
    plain = writers.save_aligned(family, tmp_path / "plain")
    quantize = {"weight_block_size": (8, 32), "names": r"(?<!weights)_proj|\.wq_b|\.wk"}
    folder = writers.save_fp8(plain, tmp_path / "fp8", **quantize)
    tensors = load_file(folder / "model.safetensors")
    indexer = "model.layers.0.self_attn.indexer"
    kinds = [tensors[f"{indexer}.{name}.weight"].dtype for name in ("wq_b", "wk", "weights_proj")]
    assert kinds == [torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float32]
    expected = theirs(folder, dtype=torch.float32)
    torch.testing.assert_close(ours(folder, backend="reference"), expected, atol=1e-3, rtol=0)
    assert (ours(folder) - expected).abs().median() < 0.01


def test_int4_is_calibrated_unless_a_layer_needs_anothers_choice(tiny):
    for family, event in ("deepseek3.2", "are calibrated"), ("glm5", "cannot calibrate"):
        with capture_logs() as logs:
            LLM(tiny(family), quantization="int4", calibration_tokens=512)
        assert any(event in line["event"] for line in logs)


def test_ranks_match_one_and_no_stage_begins_with_a_reused_choice(tiny):
    with started(tiny("glm5"), speculative_config="none") as one:
        expected = run(one, params=GREEDY)
    with started(tiny("glm5"), "tp2 pp2", max_num_batched_tokens=50) as llm:
        assert_alike(results := run(llm, params=GREEDY), expected)
        assert bits(run(llm, PROMPTS[0], GREEDY)) == bits(results[:1])
    loader = ModelLoader(ModelFiles(str(tiny("glm5"))), EngineSettings())
    partition = ModelPartition(loader, ParallelConfig(pipeline=3))
    assert [partition.unconnected(rank).layers.start for rank in range(3)] == [0, 1, 4]


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("dcp2", "--decode-context-parallel-size .* sparse attention"),
        ("pp4", "only 3 layers that can begin a stage"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_early(tiny, monkeypatch, layout, cause):
    folder = tiny("glm5")
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(SetupError, match=cause):
        started(folder, layout)


@pytest.mark.parametrize(("published", "indexers"), [(DEEPSEEK_V32, 61), (GLM_52, 21)])
def test_at_the_published_sizes_the_pool_is_used_and_the_planner_counts_it(
    tmp_path, published, indexers
):
    kind, changes = published
    kind(**changes, n_routed_experts=8, n_group=1, topk_group=1).save_pretrained(tmp_path)
    loader = ModelLoader(ModelFiles(str(tmp_path)), EngineSettings())
    whole, layers = loader.outline().model, loader.config.num_hidden_layers
    layout, needed = KVLayout.of(whole, 16), 4 * (layers * 576 + indexers * 128)
    assert len(layout.specs) == 1
    assert 0.96 < 16 * needed / layout.block_bytes <= 1
    (stage,) = ModelProfile(loader, kv_itemsize=4).stages(ParallelConfig())
    assert 16 * stage.kv_bytes(1) == layout.block_bytes
    assert {(s.window, s.width) for layer in stage.layers for s in layer.shapes} == {
        (2048, 576),
        (None, 128),
    }
    partition = ModelPartition(loader, ParallelConfig(pipeline=3))
    for shard in map(partition.unconnected, range(3)):
        own = loader.outline(shard).model
        assert KVLayout.of(own, 16, whole, shard.layers).depth == len(own.caches)


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_pattern": "FSSFS"},
        {"index_topk_pattern": ["full", "full", "shared", "full", "full"]},
        {"index_topk_freq": 2},
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
        {},
    ],
)
def test_each_way_to_say_which_layers_reuse_a_choice(tiny, keys):
    given = config_of(tiny("glm5")) | {"indexer_types": None} | keys
    expected = transformers.GlmMoeDsaConfig.from_dict(json.loads(json.dumps(given))).indexer_types
    config = find_model(given)[1]
    assert [config.has_indexer(layer) for layer in range(5)] == [x == "full" for x in expected]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("glm5", "indexer_types", ["shared"] * 5),
        ("glm5", "indexer_types", ["full"]),
        ("glm5", "indexer_rope_interleave", False),
        ("glm5", "mlp_layer_types", ["dense"]),
        ("deepseek3.2", "indexer_rope_interleave", True),
        ("deepseek3.2", "index_head_dim", 8),
        ("deepseek3.2", "q_lora_rank", None),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(tiny, family, key, value):
    with pytest.raises(SetupError, match=key):
        find_model(config_of(tiny(family)) | {key: value})
