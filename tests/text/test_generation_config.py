"""Each key of generation_config.json acts as in transformers, or is refused by name."""

import json

import pytest
import torch
import transformers

from llm_engine import LLM, InvalidRequest, SamplingParams, SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel
from tests.models import EOS

FILE = "generation_config.json"
PROMPT = [5, 6, 7, 8]
GREEDY = {"do_sample": False, "max_new_tokens": 12}
REFUSED = {
    "assistant_ensemble_weight": 0.5,
    "begin_suppress_tokens": [1],
    "cache_implementation": "quantized",
    "constraints": [1],
    "dola_layers": "high",
    "encoder_no_repeat_ngram_size": 2,
    "encoder_repetition_penalty": 1.1,
    "epsilon_cutoff": 0.1,
    "eta_cutoff": 0.1,
    "exponential_decay_length_penalty": [5, 1.5],
    "force_words_ids": [[1]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 0,
    "guidance_scale": 2,
    "max_time": 1,
    "no_repeat_ngram_size": 3,
    "num_beams": 4,
    "num_return_sequences": 2,
    "penalty_alpha": 0.6,
    "sequence_bias": [[[1, 2], 5.0]],
    "token_healing": True,
    "top_h": 0.4,
    "typical_p": 0.9,
    "watermarking_config": {"bias": 2},
}


def load(folder, **options):
    return TextModel(ModelFiles(str(folder)), **options)


def write(folder, saved):
    (folder / FILE).write_text(json.dumps(saved))


@pytest.fixture(scope="module")
def plain(tiny):
    """transformers' model, and the tokens that it gives with nothing set."""
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    return model, model.generate(torch.tensor([PROMPT]), **GREEDY)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    "keys",
    [
        lambda t: {"suppress_tokens": [t[0], 10**6]},
        lambda t: {"bad_words_ids": [t[1:3], [EOS]]},
        lambda t: {"sequence_bias": [[[9], 50.0]]},
        lambda t: {"sequence_bias": [[[EOS], 50.0]], "min_new_tokens": 3},
        lambda t: {"sequence_bias": [[[EOS], 50.0]], "min_length": 9},
        lambda t: {"max_new_tokens": None, "max_length": 9},
    ],
)
def test_the_tokens_are_those_of_transformers(edited, plain, keys):
    model, usual = plain
    folder = edited(FILE, temperature=0.7, **GREEDY | keys(usual))
    config = transformers.GenerationConfig.from_pretrained(folder)
    expected = model.generate(torch.tensor([PROMPT]), config)[0, len(PROMPT) :].tolist()
    llm = LLM(folder, dtype="float32", enforce_eager=True)
    params = llm.get_default_sampling_params()
    params.max_tokens = config.max_new_tokens
    assert llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0].token_ids == expected != usual


def test_only_an_explicit_do_sample_of_false_is_greedy(edited):
    folder = edited()
    for saved, temperature in ({}, 0.7), ({"do_sample": True}, 0.7), ({"do_sample": False}, 0):
        write(folder, saved | {"temperature": 0.7, "stop_strings": ["END"]})
        assert load(folder).defaults(100) == {"temperature": temperature, "stop": ["END"]}


def test_bounds_on_length_give_way_to_the_request_and_the_context(edited):
    model = load(edited(FILE, min_new_tokens=30, max_length=50))

    def bounds(length, context, **given):
        params = SamplingParams(**{"max_tokens": None} | given)
        (choice,) = model.lower([model.encode([1] * length)], params, max_model_len=context)
        return choice.request.params.min_tokens, choice.request.params.max_tokens

    assert bounds(10, 100) == (30, 40)
    assert bounds(10, 100, max_tokens=5) == (5, 5)
    assert bounds(10, 100, min_tokens=60) == (60, None)
    assert bounds(48, 100) == (30, None)
    assert bounds(90, 100) == (10, None)
    assert bounds(10, 25) == (15, None)


def test_without_the_file_its_keys_come_from_config_json(edited):
    stock = transformers.GenerationConfig._get_default_generation_params()
    folder = edited(**stock | {"do_sample": True, "top_p": 0.5})
    assert load(folder).defaults(100) == {}
    (folder / FILE).unlink()
    model = load(folder)
    assert model.defaults(100)["top_p"] == 0.5
    (choice,) = model.lower([model.encode("a")], SamplingParams(max_tokens=None), max_model_len=99)
    assert choice.request.params.max_tokens is None


def test_what_is_not_built_is_refused_with_a_remedy_that_works(edited):
    folder = edited()
    for key, value in REFUSED.items():
        write(folder, {key: value, "top_k": 5, "suppress_tokens": [1], "eos_token_id": 7})
        with pytest.raises(SetupError, match=rf"{FILE}, {key}: .*--generation-config vllm"):
            load(folder)
    llm = LLM(folder, generation_config="vllm", enforce_eager=True)
    assert llm.get_default_sampling_params() == SamplingParams()
    for token, reason in (1, "length"), (7, "stop"):
        (result,) = llm.generate(PROMPT, SamplingParams(logit_bias={token: 100}), use_tqdm=False)
        assert (result.outputs[0].token_ids[0], result.outputs[0].finish_reason) == (token, reason)


def test_an_embedder_is_not_refused_for_keys_that_it_never_uses(edited):
    folder = edited(FILE, no_repeat_ngram_size=3)
    module = {"type": "sentence_transformers.models.Transformer", "path": ""}
    (folder / "modules.json").write_text(json.dumps([module]))
    model = load(folder)
    with pytest.raises(InvalidRequest, match="no_repeat_ngram_size"):
        model.defaults(100)


def test_no_key_of_transformers_is_overlooked():
    honoured = """bad_words_ids do_sample eos_token_id max_length max_new_tokens min_length
        min_new_tokens min_p repetition_penalty stop_strings suppress_tokens temperature top_k
        top_p"""
    for_beams = "diversity_penalty early_stopping length_penalty low_memory num_beam_groups"
    no_effect = """_from_model_config bos_token_id cache_config compile_config
        continuous_batching_config decoder_start_token_id disable_compile max_cache_len
        output_attentions output_hidden_states output_logits output_scores pad_token_id
        prefill_chunk_size remove_invalid_values renormalize_logits return_dict_in_generate
        transformers_version use_cache"""
    for_drafts = """assistant_confidence_threshold assistant_early_exit assistant_lookbehind
        is_assistant max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
        prompt_lookup_num_tokens speculation_type target_lookbehind use_mtp"""
    known = {*REFUSED, *f"{honoured} {for_beams} {no_effect} {for_drafts}".split()}
    assert transformers.GenerationConfig().to_dict().keys() - known == set()
