"""A checkpoint's own MTP head as a drafter, and the drafters that a hybrid can and cannot have."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from llm_engine import LLM, LoRARequest, SamplingParams, SetupError
from llm_engine.backends.contract import Backend
from llm_engine.decoding.drafters import default
from llm_engine.models.deepseek import DeepseekV3
from llm_engine.models.mtp import MtpHead
from llm_proto.settings import EngineSettings
from llm_proto.speculation import SpeculativeConfig
from tests import devices
from tests.engine.mtp_heads import save_with_head, truth_of
from tests.engine.speculation.test_heads import assert_true, drafts_of
from tests.engine.speculation.test_same_tokens import (
    PARAMS,
    PROMPTS,
    assert_drafts_were_kept_and_rejected,
    run,
    stats,
)
from tests.engine.test_transfers import Manual
from tests.families.checkpoints import save_adapter
from tests.parallel.ranks import started
from tests.quantization.writers import save_aligned, save_fp8

FAMILIES = ["deepseek3", "qwen3-next", "qwen3.5", "nemotron-h-moe", "mimo"]
# No lookup matches so many tokens here, so every draft is the head's.
HEAD = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False, "prompt_lookup_min": 64}
LAYER = "model.layers.2."


def head_of(llm):
    executor = llm._engine.executor
    drafter = getattr(executor, "runner", executor)._verifier.drafter
    head = getattr(getattr(drafter, "_network", drafter), "_head", None)
    return head if isinstance(head, MtpHead) else None


def drafter_of(llm):
    return type(llm._engine.executor._verifier.drafter).__name__


def some(llm):
    return run(llm, PROMPTS[:3], PARAMS[:3])


@pytest.fixture
def changed(with_head, tmp_path):
    """Gives a copy of DeepSeek with a head, whose tensors a function has changed in place."""

    def copy(change):
        folder = shutil.copytree(with_head("deepseek3"), tmp_path / "model")
        change(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors")
        return folder

    return copy


@pytest.mark.parametrize("family", [*FAMILIES, "glm5", "glm4-moe", "glm4-lite", "qwen3.5-moe"])
def test_every_drafts_logits_are_those_of_transformers(with_head, family):
    folder = with_head(family)
    assert_true(drafts_of(folder, HEAD), truth_of(folder))


def test_a_family_can_put_the_hidden_state_first(with_head, changed, monkeypatch):
    def swap(tensors):
        name = f"{LAYER}eh_proj.weight"
        tensors[name] = tensors[name].roll(len(tensors[name]), dims=1)

    usual = DeepseekV3.mtp.fget
    swapped = property(lambda self: usual(self)._replace(is_hidden_first=True))
    monkeypatch.setattr(DeepseekV3, "mtp", swapped)
    assert_true(drafts_of(changed(swap), HEAD)[:3], truth_of(with_head("deepseek3")))


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_the_default_and_changes_no_bit(with_head, family):
    folder = with_head(family)
    expected = some(LLM(folder, speculative_config="none"))
    usual, alone = LLM(folder), LLM(folder, speculative_config=HEAD, max_num_batched_tokens=24)
    assert head_of(usual)
    assert some(usual) == some(alone) == expected
    assert_drafts_were_kept_and_rejected(alone)
    assert min(stats(alone).accepted_tokens) > 0


def test_sliding_layers_free_their_blocks_beside_a_head(with_head):
    def served(config):
        llm = LLM(with_head("mimo"), speculative_config=config)
        scheduler, held = llm._engine.scheduler, []
        update, pool = scheduler.update, scheduler.state.kv_cache.pool

        def noted(plan, result):
            held.append(pool.size - pool.free)
            return update(plan, result)

        scheduler.update = noted
        params = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True)
        return run(llm, PROMPTS[:1], params), max(held)

    (expected, alone), (found, beside) = served("none"), served(HEAD)
    assert found == expected
    assert beside <= alone + 2  # drafts may take the next block of each group


def test_a_lookup_drafts_where_it_matches_and_the_head_elsewhere(with_head):
    llm = LLM(with_head("deepseek3"), speculative_config={"method": "mtp", "adaptive": False})
    scheduler, accepted = llm._engine.scheduler, set()
    update = scheduler.update

    def noted(plan, result):
        if (outcomes := result.acceptance) is not None:
            accepted.update((outcomes.grades[outcomes.accepted > 0] > 0).tolist())
        return update(plan, result)

    scheduler.update = noted
    assert some(llm) == some(LLM(with_head("deepseek3"), speculative_config="none"))
    assert accepted == {True, False}


@pytest.mark.parametrize("name", ["deepseek", "qwen3_next", "qwen3_5", "nemotron_h"])
def test_vllms_other_names_for_it(name):
    given = json.dumps({"method": f"{name}_mtp", "num_speculative_tokens": 2})
    config = EngineSettings(speculative_config=given).speculative_config
    assert (config.method, config.num_speculative_tokens) == ("mtp", 2)


def test_a_checkpoint_that_dropped_its_head_can_borrow_one(with_head, changed):
    folder = changed(lambda tensors: [tensors.pop(n) for n in [*tensors] if n.startswith(LAYER)])
    assert json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"] == 1
    assert drafter_of(LLM(folder)) == "NgramDrafter"
    with pytest.raises(SetupError, match=f"no MTP head: it lacks the tensor '{LAYER}eh_proj"):
        LLM(folder, speculative_config="mtp")
    whole = with_head("deepseek3")
    borrowed = LLM(folder, speculative_config=HEAD | {"model": str(whole)})
    own = LLM(whole, speculative_config=HEAD)
    assert some(borrowed) == some(own)
    assert stats(borrowed).accepted_tokens == stats(own).accepted_tokens


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{LAYER}mlp.gate.weight"), f"has no tensor '{LAYER}mlp.gate.weight'"),
        (
            lambda t: t.update({f"{LAYER}rot.weight": t["model.norm.weight"].clone()}),
            f"has the tensor '{LAYER}rot.weight'",
        ),
    ],
    ids=["in part", "of another kind"],
)
def test_a_head_that_cannot_be_read_stops_only_a_start_that_asks_for_it(changed, change, message):
    folder = changed(change)
    assert drafter_of(LLM(folder)) == "NgramDrafter"
    with pytest.raises(SetupError, match=f"^--speculative-config: .*{message}"):
        LLM(folder, speculative_config="mtp")


def test_a_family_without_heads_says_so(tiny):
    with pytest.raises(SetupError, match="No MTP head is known for this model's family, Llama"):
        LLM(tiny(), speculative_config="mtp")


def test_random_weights_and_embeddings_get_no_head_unasked(with_head):
    folder = with_head("deepseek3")
    assert drafter_of(LLM(folder, load_format="dummy")) == "NgramDrafter"
    assert drafter_of(LLM(folder, runner="pooling")) == "NoneType"
    run(llm := LLM(folder, load_format="dummy", speculative_config=HEAD), PROMPTS[2], PARAMS[0])
    assert stats(llm).drafts > 0


def test_short_of_memory_it_is_not_the_default(with_head, monkeypatch):
    monkeypatch.setattr(Backend, "free_memory", lambda self: 2**24)
    folder = with_head("deepseek3")
    assert head_of(LLM(folder, kv_cache_memory_bytes=2**23))
    assert drafter_of(LLM(folder, kv_cache_memory_bytes=2**24)) == "NgramDrafter"


@pytest.mark.parametrize(("tokens", "longest"), [(1024, 1024), (256, 256), (256, 1024)])
def test_as_the_default_it_costs_neither_the_start_nor_the_context(with_head, tokens, longest):
    size = tokens * 2 * (48 + 16) * 2  # just enough for the model's own two layers
    llm = LLM(with_head("deepseek3"), kv_cache_memory_bytes=size, max_model_len=longest)
    assert (drafter_of(llm), llm._engine.limits.pool_tokens) == ("NgramDrafter", tokens)


@pytest.mark.parametrize("form", ["int4", "fp8", "fp8 but the head"])
def test_it_is_quantized_as_its_checkpoint_or_the_flag_says(tmp_path, form):
    folder = plain = save_with_head(save_aligned("deepseek3", tmp_path / "a"), tmp_path / "b")
    settings = {"quantization": "int4", "calibration_tokens": 0} if form == "int4" else {}
    if form != "int4":
        folder = save_fp8(plain, tmp_path / "c", weight_block_size=(32, 32))
    if form == "fp8 but the head":
        tensors = {
            n: t for n, t in load_file(folder / "model.safetensors").items() if LAYER not in n
        }
        tensors |= {n: t for n, t in load_file(plain / "model.safetensors").items() if LAYER in n}
        save_file(tensors, folder / "model.safetensors")
    llm = LLM(folder, dtype="float32", speculative_config=HEAD, **settings)
    experts = head_of(llm)._decoder.blocks[0].mlp.experts.up.matrix
    assert (experts.nbytes < 2 * experts.parameters) == (form != "fp8 but the head")
    assert some(llm) == some(LLM(folder, dtype="float32", speculative_config="none", **settings))
    assert_drafts_were_kept_and_rejected(llm)


def test_it_drafts_for_requests_with_adapters(with_head, tiny, tmp_path):
    lora = LoRARequest("a", 1, save_adapter(tiny("qwen3.5"), tmp_path, 0))

    def outputs(config):
        llm = LLM(with_head("qwen3.5"), enable_lora=True, speculative_config=config)
        results = llm.generate(PROMPTS[:2], PARAMS[1], lora_request=[lora, None], use_tqdm=False)
        return [result.outputs for result in results], stats(llm).drafts

    (drafted, drafts), (expected, _) = outputs(HEAD), outputs("none")
    assert (drafted, drafts > 0) == (expected, True)


@pytest.mark.parametrize("family", ["deepseek3", "qwen3-next"])
def test_blocks_from_a_kv_store_draft_as_well_as_computed_ones(with_head, family):
    def served(store):
        worker = Manual(with_head(family), store, speculative_config=HEAD, max_tokens=40)
        worker.params = dataclasses.replace(worker.params, temperature=0)
        worker.add(0, np.int32(PROMPTS[0]))
        return worker.run(), worker.engine.scheduler.stats

    (computed, first), (loaded, second) = served(store := {}), served(store)
    assert (loaded, second.loaded_tokens >= 48) == (computed, True)
    assert second.accepted_tokens == first.accepted_tokens != [0] * 3


@pytest.mark.parametrize(("family", "layout"), [("deepseek3", "dcp2"), ("qwen3-next", "tp2 ep")])
def test_it_is_divided_among_ranks(with_head, family, layout):
    def drafted(layout):
        with started(with_head(family), layout, speculative_config=HEAD) as llm:
            (((output,), _),) = run(llm, PROMPTS[:1], PARAMS[0])
            return output.token_ids, stats(llm).accepted_tokens

    assert drafted(layout) == drafted("")


def test_ranks_draft_with_it_only_if_all_can(with_head, monkeypatch):
    with started(with_head("deepseek3"), "tp2") as llm:
        assert head_of(llm)
        expected = some(llm)
    monkeypatch.setattr(default, "_SPARE_COPIES", 2**40)  # on rank 0 alone
    with started(with_head("deepseek3"), "tp2") as llm:
        assert (head_of(llm), some(llm)) == (None, expected)


def test_a_pipeline_does_without_it(with_head):
    with started(with_head("deepseek3"), "pp2") as llm:
        assert not head_of(llm)
        assert run(llm, PROMPTS[2], PARAMS[0])
    with pytest.raises(SetupError, match="mtp does not work with --pipeline-parallel-size"):
        started(with_head("deepseek3"), "pp2", speculative_config="mtp")


@pytest.mark.parametrize("backend", [*filter(None, [devices.CUDA])])
def test_it_is_the_default_on_a_gpu_and_drafts_as_on_the_host(with_head, monkeypatch, backend):
    settings = {"batch_invariant": True, "dtype": "float32", "max_model_len": 16}
    settings |= {"max_num_seqs": 1, "max_num_batched_tokens": 3, "num_gpu_blocks_override": 32}
    folder, params = with_head("qwen3.5"), SamplingParams(temperature=1, seed=2, max_tokens=7)
    host = LLM(folder, backend=devices.HOST, speculative_config=HEAD, **settings)
    # Otherwise the drafts' lengths would depend on the machine's speed.
    monkeypatch.setattr(default, "SpeculativeConfig", lambda method: SpeculativeConfig(**HEAD))
    llm = LLM(folder, backend=backend, **settings)
    assert run(llm, PROMPTS[3], params) == run(host, PROMPTS[3], params)
    assert stats(llm).accepted_tokens == stats(host).accepted_tokens
    assert_drafts_were_kept_and_rejected(llm)


@pytest.mark.parametrize("family", ["lfm2", "mamba2"])
def test_a_hybrid_without_a_head_drafts_by_lookup(tiny, monkeypatch, family):
    monkeypatch.setattr(default, "_LEAST_WEIGHTS", 1)
    assert drafter_of(LLM(tiny(family))) == "NgramDrafter"
    with pytest.raises(SetupError, match="self_draft does not work with a hybrid model"):
        LLM(tiny(family), speculative_config="self_draft")


def test_a_draft_model_cannot_have_a_recurrent_state(tiny):
    with pytest.raises(SetupError, match=r"The draft model .* has layers with a recurrent state"):
        LLM(tiny(), speculative_config={"model": str(tiny("lfm2"))})


def test_nor_can_a_head(edited):
    folder = edited(family="nemotron-h-moe", mtp_layers_block_type=["linear_attention", "moe"])
    with pytest.raises(SetupError, match="This MTP head has a layer with a recurrent state"):
        LLM(folder, load_format="dummy", speculative_config="mtp")


def test_a_hybrid_can_have_a_draft_model_with_only_attention(tiny):
    config = {"model": str(tiny()), "adaptive": False, "num_speculative_tokens": 2}
    llm, alone = (LLM(tiny("lfm2"), speculative_config=each) for each in (config, "none"))
    params = SamplingParams(temperature=2, seed=1, max_tokens=40, logprobs=1)  # it is often right
    assert run(llm, PROMPTS[:2], params) == run(alone, PROMPTS[:2], params)
    assert_drafts_were_kept_and_rejected(llm)
