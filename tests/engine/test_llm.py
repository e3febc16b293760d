"""The offline API, as a user calls it."""

import signal
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

from llm_engine import LLM, InvalidRequest, SamplingParams
from tests.models import EOS

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNT = "1, 2, 3, 4,"


def greedy(llm, prompt, **params):
    (result,) = llm.generate(prompt, SamplingParams(temperature=0, **params), use_tqdm=False)
    return result.outputs[0]


def test_chat_ends_at_eos_and_shows_progress(smol, capsys):
    (result,) = smol.chat(QUESTION, SamplingParams(temperature=0, max_tokens=30, logprobs=2))
    (output,) = result.outputs
    assert output.text == "The capital of France is Paris."
    assert (output.finish_reason, output.stop_reason, output.token_ids[-1]) == ("stop", None, 2)
    assert result.prompt.endswith("<|im_start|>assistant\n")
    first = output.logprobs[0][output.token_ids[0]]
    assert (first.rank, first.decoded_token, len(output.logprobs[0])) == (1, "The", 2)
    chosen = zip(output.logprobs, output.token_ids, strict=True)
    assert output.cumulative_logprob == sum(entry[token].logprob for entry, token in chosen)
    assert "1/1" in capsys.readouterr().err


def test_prompts_come_in_several_forms(smol):
    ids = smol.get_tokenizer().encode(COUNT)
    forms = [COUNT, ids, {"prompt": COUNT}, {"prompt_token_ids": ids, "cache_salt": "s"}]
    results = smol.generate(forms, SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
    assert [result.outputs[0].text for result in results] == [" 5, 6,"] * 4
    assert [result.prompt for result in results] == [COUNT, None, COUNT, None]


def test_each_way_to_stop(smol):
    def ending(**params):
        output = greedy(smol, COUNT, **params)
        return output.text, output.finish_reason, output.stop_reason, len(output.token_ids)

    (comma,) = smol.get_tokenizer().encode(",")
    assert ending(max_tokens=2) == (" 5", "length", None, 2)
    assert ending(stop=["never", ", 7"]) == (" 5, 6", "stop", ", 7", 8)
    assert ending(stop_token_ids=[comma], max_tokens=3) == (" 5", "stop", comma, 3)


def test_min_tokens_and_ignore_eos_hold_off_the_end(tiny):
    llm, bias = LLM(tiny()), {EOS: 100}
    assert greedy(llm, "a", logit_bias=bias).token_ids == [EOS]
    assert greedy(llm, "a", logit_bias=bias, min_tokens=3).token_ids.index(EOS) == 3
    assert greedy(llm, "a", logit_bias=bias, ignore_eos=True).token_ids == [EOS] * 16


def test_choice_i_is_the_request_with_seed_plus_i(tiny):
    llm = LLM(tiny())
    (result,) = llm.generate("a", SamplingParams(n=3, seed=5), use_tqdm=False)
    singles = llm.generate(["a"] * 3, [SamplingParams(seed=s) for s in (5, 6, 7)], use_tqdm=False)
    assert [o.token_ids for o in result.outputs] == [r.outputs[0].token_ids for r in singles]
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3


def test_generation_ends_at_the_context_or_the_pool(tiny):
    for settings in ({"max_model_len": 32}, {"num_gpu_blocks_override": 2}):
        output = greedy(LLM(tiny(), **settings), "a" * 20, max_tokens=None, ignore_eos=True)
        assert (len(output.token_ids), output.finish_reason) == (12, "length")


def test_the_models_defaults_apply_without_parameters(edited):
    llm = LLM(edited("generation_config.json", top_k=1, max_new_tokens=5))
    (result,) = llm.generate("abc", use_tqdm=False)
    assert result.outputs[0].token_ids == greedy(llm, "abc", max_tokens=5).token_ids


def test_a_prompt_of_one_token_has_no_logprobs_to_give(tiny):
    (result,) = LLM(tiny()).generate("a", SamplingParams(prompt_logprobs=2), use_tqdm=False)
    assert result.prompt_logprobs == [None]


def test_a_long_prompt_is_scored_in_slices_that_the_trial_run_has_made_room_for(tiny, monkeypatch):
    llm, sizes = LLM(tiny(), max_num_seqs=2, speculative_config="none"), []
    runner = llm._engine.executor
    logprobs = runner.backend.logprobs

    def watched(logits, *rest):
        sizes.append(len(logits))
        return logprobs(logits, *rest)

    monkeypatch.setattr(runner.backend, "logprobs", watched)
    runner.warm_up()
    room, sizes[:] = max(sizes), []
    (result,) = llm.generate("a" * 1000, SamplingParams(prompt_logprobs=20), use_tqdm=False)
    assert (len(result.prompt_logprobs), sum(sizes)) == (1000, 999)
    assert max(sizes) <= room < 64


@pytest.mark.parametrize("bad", ["", [10**6], "\ud800", {"multi_modal_data": 1}, [1.5]])
def test_a_bad_prompt_is_refused_before_any_work(smol, bad):
    steps = smol._engine.scheduler.stats.steps
    with pytest.raises(InvalidRequest, match=r"^prompt"):
        smol.generate(["fine", bad], use_tqdm=False)
    assert (smol._engine.busy, smol._engine.scheduler.stats.steps) == (False, steps)


def test_it_can_be_used_again_after_ctrl_c(smol):
    main = threading.main_thread().ident
    threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        greedy(smol, COUNT, max_tokens=8000, ignore_eos=True)
    assert greedy(smol, COUNT, max_tokens=2).text == " 5"
    stats = smol._engine.scheduler.stats
    assert stats.free_blocks == stats.total_blocks


def test_a_request_that_meets_nan_fails_alone(edited):
    folder = edited(family="qwen3")
    healthy = greedy(LLM(folder), [1] * 20, max_tokens=4).token_ids
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][300] = torch.nan
    safetensors.torch.save_file(tensors, folder / "nan.safetensors")
    (folder / "nan.safetensors").replace(folder / "model.safetensors")
    llm, params = (
        LLM(folder, num_gpu_blocks_override=5),
        SamplingParams(temperature=0, max_tokens=4),
    )
    bad, good = llm.generate([[300] * 40, [1] * 20], params, use_tqdm=False)
    assert (bad.outputs[0].finish_reason, good.outputs[0].token_ids) == ("error", healthy)
    # This one gets the blocks that are full of NaN.
    assert greedy(llm, {"prompt": [1] * 20, "cache_salt": "s"}, max_tokens=4).token_ids == healthy


def test_numpy_values_are_taken_and_wrong_types_are_named(smol):
    params = SamplingParams(temperature=np.float64(0), max_tokens=np.int64(2))
    ids = np.array([[33, 28, 34]])
    results = [smol.generate(p, params, use_tqdm=False)[0] for p in (ids, ids[0], list(ids[0]))]
    assert [result.prompt_token_ids for result in results] == [[33, 28, 34]] * 3
    with pytest.raises(InvalidRequest, match="prompt: expected array, got null"):
        smol.generate(None)
    with pytest.raises(InvalidRequest, match="messages: expected array, got object"):
        smol.chat({"role": "user", "content": "Hi"})
