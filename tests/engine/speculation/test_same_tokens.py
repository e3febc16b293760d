"""With any drafter, and beside any other feature, tokens and logprobs are those of a plain run."""

import dataclasses
import json

import numpy as np
import pytest
import transformers

from llm_engine import LLM, SamplingParams
from llm_proto.request import Request
from llm_proto.sampling import StructuredOutputsParams
from tests import devices
from tests.engine.test_transfers import Manual, filled
from tests.models import SMOL, random_prompts

METHODS = ["ngram", "draft_model", "medusa", "eagle", "eagle3"]
COMMON = {"max_tokens": 48, "ignore_eos": True, "logprobs": 2}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 4}},
    "required": ["a"],
}
PARAMS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(temperature=0.3, seed=1, prompt_logprobs=1, **COMMON),
    SamplingParams(
        temperature=0.3,
        seed=2,
        top_k=9,
        top_p=0.9,
        frequency_penalty=0.1,
        repetition_penalty=1.05,
        **COMMON,
    ),
    SamplingParams(
        temperature=0,
        max_tokens=48,
        min_tokens=20,
        stop_token_ids=list(range(0, 256, 16)),
        logit_bias={5: 1},
    ),
    SamplingParams(
        temperature=0.2,
        seed=3,
        max_tokens=48,
        logprobs=1,
        structured_outputs=StructuredOutputsParams(json=SCHEMA),
    ),
    SamplingParams(
        temperature=0, allowed_token_ids=[64, 65, 66, 67], bad_words=["ab", "cca", "bbbb"], **COMMON
    ),
]
PROMPTS = random_prompts([70, 33, 15, 1, 20, 40])


def run(llm, prompts=PROMPTS, params=PARAMS):
    results = llm.generate(prompts, params, use_tqdm=False)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def stats(llm):
    return llm._engine.scheduler.stats


def assert_drafts_were_kept_and_rejected(llm):
    assert 0 < sum(stats(llm).accepted_tokens) < stats(llm).draft_tokens
    assert stats(llm).free_blocks == stats(llm).total_blocks or llm._engine.busy


@pytest.fixture(scope="module")
def plain(target, compiler):
    llm = LLM(target, speculative_config="none")
    llm._compiler = compiler
    return llm


@pytest.fixture(scope="module")
def expected(plain):
    found = run(plain)
    assert stats(plain).drafts == 0
    return found


@pytest.fixture(scope="module", params=[*METHODS, "self_draft"])
def load(request, target, plain, config_of):
    def loaded(**settings):
        llm = LLM(target, speculative_config=config_of(request.param), **settings)
        llm._compiler = plain._compiler
        return llm

    return loaded


@pytest.mark.parametrize(
    "settings",
    [{}, {"enforce_eager": True}, {"max_num_batched_tokens": 9}, {"max_num_seqs": 1}],
    ids=str,
)
def test_with_penalties_logprobs_stops_and_constraints(load, expected, settings):
    llm = load(**settings)
    assert run(llm) == expected
    assert_drafts_were_kept_and_rejected(llm)


def steps_saved(llm, expected):
    """By each kind of request, when it runs alone."""
    for prompt, params, result in zip(PROMPTS, PARAMS, expected, strict=True):
        before = stats(llm)
        assert run(llm, [prompt], params) == [result]
        assert stats(llm).draft_tokens > before.draft_tokens
        yield len(result[0][0].token_ids) - (stats(llm).steps - before.steps)


def test_each_kind_of_request_gets_drafts_by_itself(load, expected):
    assert sum(steps_saved(load(), expected)) > 0


def test_each_kind_of_request_gains_steps_from_a_good_drafter(target, plain, expected):
    """A model drafts without the constraints, so for those the good one is the lookup."""
    saved = []
    for config in ({"model": str(target)}, {"method": "ngram", "prompt_lookup_min": 1}):
        llm = LLM(target, speculative_config=config | {"adaptive": False})
        llm._compiler = plain._compiler
        saved.append(list(steps_saved(llm, expected)))
    assert min(saved[0][:4] + saved[1][4:]) > 0


@pytest.mark.parametrize("caching", [True, False])
def test_preempted(load, expected, caching):
    llm = load(num_gpu_blocks_override=14, enable_prefix_caching=caching)
    assert run(llm) == expected
    assert stats(llm).preemptions > 0 < stats(llm).drafts


def test_the_prefix_cache_has_only_what_was_accepted(load, plain, expected):
    run(llm := load())
    assert_drafts_were_kept_and_rejected(llm)
    longer = [p + r[0][0].token_ids for p, r in zip(PROMPTS, expected, strict=True)]
    plain.reset_prefix_cache()
    assert run(llm, longer, PARAMS[0]) == run(plain, longer, PARAMS[0])
    assert llm.generate(longer[0][:-1], use_tqdm=False)[0].num_cached_tokens == 112


@pytest.fixture(scope="module")
def endings(plain, expected):
    """Parameters that end one reply in every way at every token, and their plain results."""
    (whole,), _ = expected[0]
    ends = [{"max_tokens": n} for n in range(1, 48)]
    ends += [
        {"stop_token_ids": [token], "min_tokens": n} for n, token in enumerate(whole.token_ids)
    ]
    ends += [
        {"stop": [whole.text[n : n + 2]], "min_tokens": n // 2} for n in range(len(whole.text) - 1)
    ]
    params = [dataclasses.replace(PARAMS[0], **end) for end in ends]
    return params, run(plain, PROMPTS[:1] * len(params), params)


def test_every_way_of_ending_at_every_place_in_a_draft(load, endings):
    llm, (params, results) = load(max_num_seqs=16), endings
    assert run(llm, PROMPTS[:1] * len(params), params) == results
    assert sum(stats(llm).accepted_tokens) > len(params)


@pytest.mark.parametrize("limit", [{"max_model_len": 112}, {"num_gpu_blocks_override": 7}], ids=str)
def test_up_to_the_context_limit(load, expected, limit):
    llm, params = load(**limit), dataclasses.replace(PARAMS[0], max_tokens=None)
    (((output,), _),) = run(llm, PROMPTS[:1], params)
    assert (output.token_ids, output.finish_reason) == (expected[0][0][0].token_ids[:42], "length")
    assert stats(llm).drafts > 0


def test_going_on_from_another_workers_output(load, expected):
    engine, tokens = load()._engine, expected[2][0][0].token_ids
    engine.add(Request(0, np.int32(PROMPTS[2]), PARAMS[2], output=np.int32(tokens[:11])))
    rest = []
    while engine.busy:
        rest += [token.id for token in engine.step() or ()]
    assert rest == tokens[11:]
    assert engine.scheduler.stats.drafts > 0


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_blocks_from_a_kv_store_draft_as_well_as_computed_ones(target, config_of, method):
    def served(store):
        worker = Manual(target, store, speculative_config=config_of(method), max_tokens=40)
        worker.params = dataclasses.replace(worker.params, temperature=0)
        worker.add(0, np.int32(PROMPTS[0]))
        return worker.run(), worker.engine.scheduler.stats

    (computed, first), (loaded, second) = served(store := {}), served(store)
    assert (loaded, second.loaded_tokens) == (computed, 64)
    assert second.accepted_tokens == first.accepted_tokens != [0] * 3
    # Only EAGLE's KV is stored, so only its blocks are of no use to a plain worker.
    of_plain = filled(target, [np.int32(PROMPTS[0])], speculative_config="none")[0]
    assert bool(of_plain.keys() & store.keys()) == (method == "draft_model")


@pytest.mark.parametrize("family", ["qwen2-sliding", "gpt2"])
def test_other_families_as_target_and_draft(tiny, nearly, family):
    config = {"model": nearly(tiny(family)), "adaptive": False}
    llm, alone = (LLM(tiny(family), speculative_config=c) for c in (config, "none"))
    assert run(llm, PROMPTS[:3], PARAMS[:3]) == run(alone, PROMPTS[:3], PARAMS[:3])
    assert_drafts_were_kept_and_rejected(llm)


def test_a_draft_model_with_few_layers_leaves_sliding_groups_their_window(tiny, tmp_path):
    folder, cut = tiny("gpt-oss"), {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    transformers.AutoModelForCausalLM.from_pretrained(folder, **cut).save_pretrained(tmp_path)
    config = {"method": "draft_model", "model": str(tmp_path), "adaptive": False}
    llm = LLM(folder, speculative_config=config)
    expected = run(LLM(folder, speculative_config="none"), PROMPTS[:3], PARAMS[:3])
    for _ in range(2):  # the second time, from the prefix cache
        assert run(llm, PROMPTS[:3], PARAMS[:3]) == expected
    assert stats(llm).draft_tokens
    assert [m.frees_behind for m in llm._engine.scheduler.kv_cache.managers] == [False, True]


def test_a_draft_model_with_a_shorter_context_and_another_padding(tiny, plain, expected, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("deep"))
    model.resize_token_embeddings(290)
    model.config.max_position_embeddings = 90
    model.save_pretrained(tmp_path)
    llm = LLM(tiny("deep"), speculative_config={"model": str(tmp_path), "adaptive": False})
    assert run(llm, PROMPTS[:1], PARAMS[0]) == expected[:1]
    assert 5 < sum(stats(llm).accepted_tokens) < 20


def test_a_draft_with_the_targets_noise_is_accepted_at_any_temperature(target):
    llm = LLM(target, speculative_config={"model": str(target), "adaptive": False})
    run(llm, PROMPTS[:3], SamplingParams(temperature=1.5, seed=4, presence_penalty=1, **COMMON))
    assert sum(stats(llm).accepted_tokens) == stats(llm).draft_tokens > 100


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("backend", ["reference", *filter(None, [devices.CUDA])])
def test_on_the_other_backends(target, config_of, tiny, nearly, backend, method):
    """A prompt's chunks share steps with drafts, and on a GPU all of it is in graphs."""
    config = config_of(method)
    if method in ("ngram", "draft_model"):  # only heads need the deep target
        target = tiny()
        config |= {"model": nearly(target)} if "model" in config else {}
    settings = {
        "backend": backend,
        "batch_invariant": True,
        "dtype": "float32",
        "max_model_len": 64,
    }
    settings |= {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_gpu_blocks_override": 12}
    params = [
        SamplingParams(temperature=0, max_tokens=9, allowed_token_ids=[64, 65]),
        SamplingParams(temperature=2, seed=1, max_tokens=10),  # where any drafter is often right
    ]
    prompts = [[64, 65, 65, 64, 64], PROMPTS[2][:9]]
    llm = LLM(target, speculative_config=config, **settings)
    ours = LLM(target, speculative_config=config, **settings | {"backend": devices.HOST})
    assert run(llm, prompts, params) == run(ours, prompts, params)
    assert stats(llm).accepted_tokens == stats(ours).accepted_tokens != [0] * 3


def test_by_default_a_real_model_that_quotes_its_prompt_gets_drafts(smol):
    code = json.dumps(
        {
            f"key_{word}": f"{word} value {i}"
            for i, word in enumerate(["red", "green", "blue", "grey"])
        }
    )
    prompt, params = (
        f"{code}\n{code}\n{code[:9]}",
        SamplingParams(temperature=0, max_tokens=36, logprobs=1),
    )
    before, alone = stats(smol), LLM(SMOL, speculative_config="none")
    assert run(smol, [prompt], params) == run(alone, [prompt], params)
    assert stats(smol).draft_tokens > before.draft_tokens
