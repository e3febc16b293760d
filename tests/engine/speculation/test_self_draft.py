"""A model that drafts for itself from a 4-bit copy, on its own KV; and when that is the default."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_engine import LLM, LoRARequest, SamplingParams, SetupError
from llm_engine.backends.contract import Backend
from llm_engine.decoding.drafters import default
from llm_engine.decoding.drafters.self_draft import CopyDrafter
from llm_engine.models import int4_copy
from llm_engine.models.llama import Llama
from tests import devices
from tests.engine.speculation.test_same_tokens import (
    PARAMS,
    PROMPTS,
    assert_drafts_were_kept_and_rejected,
    run,
    stats,
)
from tests.engine.test_transfers import filled
from tests.families.checkpoints import asking, picture, save_adapter
from tests.parallel.ranks import started

BOTH = {"method": "self_draft", "adaptive": False, "num_speculative_tokens": 4}
COPY_ALONE = BOTH | {"prompt_lookup_min": 64}  # no match is that long
SAMPLED = SamplingParams(seed=1, max_tokens=30, ignore_eos=True, logprobs=0)


def round_with(monkeypatch, rounding):
    monkeypatch.setattr(int4_copy._CopyQuantizer, "__call__", lambda _, w, device: rounding(w))


@pytest.fixture
def unrounded(monkeypatch):
    """The copy has the model's bits, so a draft fails only if the copy misses an input."""
    round_with(monkeypatch, lambda weight: weight)


def assert_every_draft_was_kept(llm):
    assert sum(stats(llm).accepted_tokens) == stats(llm).draft_tokens > 15


@pytest.mark.parametrize("family", ["gemma3", "gpt2", "granite-moe", "deepseek3"])
def test_with_windows_experts_and_latents(tiny, family):
    llm, plain = (LLM(tiny(family), speculative_config=c) for c in (COPY_ALONE, "none"))
    assert run(llm, PROMPTS[:3], PARAMS[:3]) == run(plain, PROMPTS[:3], PARAMS[:3])
    assert_drafts_were_kept_and_rejected(llm)
    assert llm._engine.scheduler.kv_cache.specs == plain._engine.scheduler.kv_cache.specs


def test_the_copy_has_the_adapters_and_the_noise(tiny, unrounded, tmp_path):
    loras = [LoRARequest(str(i), i, save_adapter(tiny(), tmp_path / str(i), i)) for i in (1, 2)]
    llm = LLM(tiny(), enable_lora=True, speculative_config=COPY_ALONE)
    llm.generate(PROMPTS[:3], SAMPLED, lora_request=[*loras, None], use_tqdm=False)
    assert_every_draft_was_kept(llm)


@pytest.mark.parametrize("family", ["idefics3", "qwen2-vl"])
def test_the_copy_sees_pictures_with_no_encoder_of_its_own(tiny, unrounded, family):
    llm = LLM(tiny(family), speculative_config=COPY_ALONE)
    llm.chat([asking("Is", picture(), "?"), asking("No picture.")], SAMPLED, use_tqdm=False)
    assert_every_draft_was_kept(llm)
    copy = llm._engine.executor._verifier.drafter._network._copy
    assert copy.images._backend.device.type == "meta"
    assert copy.embedding is llm._engine.executor.model.embedding


def test_the_copy_has_the_scales_of_an_fp8_cache(tiny, unrounded, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    path = min(folder.glob("*.safetensors"))
    names = [f"model.layers.{i}.self_attn.{kind}_scale" for i in range(2) for kind in "kv"]
    save_file(load_file(path) | {name: torch.tensor(0.03) for name in names}, path)
    llm = LLM(folder, kv_cache_dtype="fp8", speculative_config=COPY_ALONE)
    run(llm, PROMPTS[:2], SAMPLED)
    assert_every_draft_was_kept(llm)


def test_under_the_ratio_rule_it_looks_nothing_up(tiny, unrounded):
    """A match has no distribution, and here the model would often reject it."""
    llm = LLM(tiny(), speculative_config=BOTH | {"acceptance": "ratio"})
    run(llm, [[64, 65] * 9], dataclasses.replace(SAMPLED, logit_bias={64: 9, 65: 9}))
    assert_every_draft_was_kept(llm)


def test_with_dummy_weights(tiny, unrounded):
    run(llm := LLM(tiny(), load_format="dummy", speculative_config=COPY_ALONE), PROMPTS, SAMPLED)
    assert_every_draft_was_kept(llm)


@pytest.mark.parametrize("is_broken", [False, True])
def test_no_entry_of_the_copy_stays_in_a_block(tiny, monkeypatch, is_broken):
    """A copy of NaNs drafts nothing, and so writes further than the model does in that step."""
    if is_broken:
        round_with(monkeypatch, lambda weight: torch.full_like(weight, torch.nan))
    passes, logits = [], CopyDrafter.logits
    monkeypatch.setattr(CopyDrafter, "logits", lambda *args: passes.append(1) or logits(*args))
    prompts = [np.int32(prompt) for prompt in (*PROMPTS, *PROMPTS[:2])]
    (store, outputs), (plain_store, plain_outputs) = (
        filled(tiny(), prompts, max_tokens=70, num_gpu_blocks_override=30, speculative_config=c)
        for c in (COPY_ALONE, "none")
    )
    assert len(passes) > 70
    assert outputs == plain_outputs
    assert len(store) > sum(len(prompt) // 16 for prompt in PROMPTS) + 20  # replies' blocks too
    assert {k: v.tobytes() for k, v in store.items()} == {
        k: v.tobytes() for k, v in plain_store.items()
    }


def test_the_copy_runs_only_for_a_sequence_with_no_match(tiny, monkeypatch):
    slots, logits = set(), CopyDrafter.logits

    def watched(self, depth, rows, plan, drafts):
        slots.update(plan.slots[rows].tolist())
        return logits(self, depth, rows, plan, drafts)

    monkeypatch.setattr(CopyDrafter, "logits", watched)
    looping = SamplingParams(temperature=0, max_tokens=30, allowed_token_ids=[64])
    llm = LLM(tiny(), speculative_config=BOTH)
    run(llm, [[64] * 9], looping)
    assert (slots, stats(llm).accepted_tokens[3] > 3) == (set(), True)
    assert not any(plan.work.passes for plan in collected(llm, [[64] * 9], looping))
    assert any(plan.work.passes for plan in collected(llm, [[64] * 9, [1]], [looping, SAMPLED]))
    assert len(slots) == 1


def collected(llm, prompts, params):
    """The run's plans, with the work that the step-cost model learns from."""
    plans, meter = [], llm._engine.scheduler.meter
    meter.collected = lambda plan: plans.append(plan) or type(meter).collected(meter, plan)
    run(llm, prompts, params)
    return plans


@pytest.mark.parametrize("backend", ["reference", *filter(None, [devices.CUDA])])
def test_on_the_other_backends(tiny, backend):
    settings = {"dtype": "float32", "batch_invariant": True, "max_model_len": 32}
    settings |= {"max_num_seqs": 1, "max_num_batched_tokens": 4, "num_gpu_blocks_override": 2}
    llm = LLM(tiny(), backend=backend, speculative_config=BOTH, **settings)
    plain = LLM(tiny(), backend=devices.HOST, speculative_config="none", **settings)
    params = SamplingParams(temperature=2, seed=1, max_tokens=7)
    assert run(llm, [[64, 65]], params) == run(plain, [[64, 65]], params)
    assert sum(stats(llm).accepted_tokens) > 1


def test_it_divides_among_tensor_and_context_ranks(tiny):
    with started(tiny(), "dcp2", speculative_config=BOTH) as llm:
        drafted = [result[0][0].token_ids for result in run(llm, PROMPTS[:2], PARAMS[0])]
        assert sum(stats(llm).accepted_tokens) > 40
    plain = run(LLM(tiny(), speculative_config="none"), PROMPTS[:2], PARAMS[0])
    assert drafted == [result[0][0].token_ids for result in plain]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": "int8"}, "needs unquantized weights, and these are int8"),
        ({"pipeline_parallel_size": 2}, "does not work with --pipeline-parallel-size"),
    ],
)
def test_what_it_refuses(tiny, settings, message):
    with pytest.raises(SetupError, match=f"--speculative-config: self_draft {message}"):
        LLM(tiny(), speculative_config="self_draft", **settings)


def has_copy(llm):
    return hasattr(llm._engine.executor._verifier.drafter, "_network")


@pytest.fixture
def large(monkeypatch):
    """Any model counts as large."""
    monkeypatch.setattr(default, "_LEAST_WEIGHTS", 1)


def test_as_the_default_it_changes_no_token_and_no_fingerprint(tiny, request):
    small = LLM(tiny())
    request.getfixturevalue("large")
    llm = LLM(tiny())
    assert (has_copy(small), has_copy(llm)) == (False, True)
    assert llm._engine.scheduler.fingerprint == small._engine.scheduler.fingerprint
    assert run(llm, PROMPTS[:3], PARAMS[:3]) == run(small, PROMPTS[:3], PARAMS[:3])


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {}), ("llama", {"quantization": "int8"}), ("llama", {"load_format": "dummy"})],
)
def test_where_it_would_not_pay_the_default_is_ngram(tiny, large, family, settings):
    llm = LLM(tiny(family), **settings)
    assert type(llm._engine.executor._verifier.drafter).__name__ == "NgramDrafter"


def test_it_is_not_the_default_for_a_plugins_model(tiny, large, monkeypatch):
    monkeypatch.setattr(Llama, "__module__", "plugin")
    assert not has_copy(LLM(tiny()))


@pytest.mark.parametrize("trouble", ["a large pool", "another program", "an allocation"])
def test_short_of_memory_the_default_is_ngram(tiny, large, monkeypatch, trouble):
    free, build = [2**24], int4_copy.Int4Copier.build
    monkeypatch.setattr(Backend, "free_memory", lambda self: free[0])
    assert has_copy(LLM(tiny(), kv_cache_memory_bytes=2**23))

    def disturbed(*args):
        if trouble == "an allocation":
            raise MemoryError
        free[0] = 2**23
        return build(*args)

    if trouble != "a large pool":
        monkeypatch.setattr(int4_copy.Int4Copier, "build", disturbed)
    llm = LLM(tiny(), kv_cache_memory_bytes=2**24 if trouble == "a large pool" else 2**23)
    assert type(llm._engine.executor._verifier.drafter).__name__ == "NgramDrafter"


def test_the_default_copy_does_not_shrink_the_pool(tiny, large, monkeypatch):
    free, build = [2**24], int4_copy.Int4Copier.build
    monkeypatch.setattr(Backend, "free_memory", lambda self: free[0])

    def counted(copier, *args):
        free[0] -= copier.size
        return build(copier, *args)

    monkeypatch.setattr(int4_copy.Int4Copier, "build", counted)
    plain, llm = LLM(tiny(), speculative_config="ngram"), LLM(tiny())
    assert has_copy(llm)
    assert llm._engine.limits.pool_tokens == plain._engine.limits.pool_tokens
