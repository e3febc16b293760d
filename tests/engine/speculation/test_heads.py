"""The drafters' logits, the formats that heads come in, and the command that trains them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from llm_engine import LLM, SamplingParams, SetupError
from llm_engine.heads import cli
from llm_engine.heads.corpus import own_questions, read_corpus, write_corpus
from tests.engine.speculation.truth import Truth
from tests.models import GPT2, random_prompts
from tests.parallel.ranks import started

PROMPTS = random_prompts([37, 9])


def drafts_of(target, config, **settings):
    """Each draft of a run: its history, its tokens and their logits."""
    llm = LLM(
        target,
        dtype="float32",
        speculative_config=config | {"adaptive": False},
        max_num_batched_tokens=24,
        **settings,
    )
    runner, found = llm._engine.executor, {}
    drafter, state = runner._verifier.drafter, runner.state
    drafter = getattr(drafter, "_network", drafter)  # one that comes after a lookup
    propose = drafter._propose

    def watched(logits, slots, ends, rows):
        propose(logits, slots, ends, rows)
        runner.backend.synchronize()
        for slot, row in zip(slots[: len(rows)].tolist(), logits, strict=False):
            history = tuple(state.tokens[slot, : state.lengths[slot]].tolist())
            found.setdefault(history, []).append((int(row.argmax()), row.float().cpu().clone()))

    drafter._propose = watched
    llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    assert len(found) > 8
    assert sum(llm._engine.scheduler.stats.accepted_tokens) > 0
    return [
        (list(h), [t for t, _ in rows], torch.stack([r for _, r in rows]))
        for h, rows in found.items()
    ]


def assert_true(drafts, truth, **options):
    with torch.no_grad():
        for history, draft, logits in drafts:
            assert_close(logits, truth(history, draft, **options), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("method", ["draft_model", "medusa", "eagle", "eagle3"])
def test_every_drafts_logits_are_those_of_plain_torch(target, config_of, method, backend):
    config = config_of(method)
    truth = getattr(Truth(target, Path(config["model"])), method)
    assert_true(drafts_of(target, config, backend=backend), truth)


def test_the_command_reports_heads_that_have_learnt(trained):
    folder, printed = trained
    lengths = dict(re.findall(r"(\w+) at temperature 0: ([\d.]+) tokens a step", printed))
    assert lengths.keys() == {"medusa", "eagle", "eagle3"}
    assert all(float(length) > 1.3 for length in lengths.values()), printed
    assert len(read_corpus(folder / "corpus.jsonl")) == 140
    assert (folder / "corpus.jsonl").stat().st_mode & 0o777 == 0o600


def test_a_corpus_outlives_an_interruption_and_a_prompt_that_is_too_long(target, tmp_path):
    llm, questions = LLM(target), [f"Why {n}?" for n in range(120)]
    questions[3] *= 999

    def interrupted():
        yield from questions[:100]
        raise KeyboardInterrupt

    def write(given, name):
        write_corpus(llm, iter(given), 10**6, 4, 0, tmp_path / name)
        return read_corpus(tmp_path / name)

    with pytest.raises(KeyboardInterrupt):
        write(interrupted(), "resumed.jsonl")
    assert not (tmp_path / "resumed.jsonl").exists()
    questions[:96], whole = [""] * 96, write(questions, "whole.jsonl")  # those are not asked again
    assert write(questions, "resumed.jsonl") == whole
    assert len(whole) == 119


@pytest.fixture
def complaint(monkeypatch, tmp_path):
    """Gives what the command exits with. It runs in this process, which has torch already."""

    def of(*arguments):
        monkeypatch.setattr(sys, "argv", ["engine-train-heads", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code

    monkeypatch.setattr(cli, "configure_logs", lambda: None)
    monkeypatch.chdir(tmp_path)
    return of


def test_another_models_corpus_is_refused(trained, tiny, complaint):
    message = complaint(tiny(), f"--output-dir={trained[0]}")
    assert "was made with another model or other prompts" in message


def test_a_model_writes_its_own_prompts(target):
    questions = own_questions(LLM(target), seed=0)
    assert len({next(questions) for _ in range(120)}) == 120


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--prompts=absent.txt", "Cannot read the prompts in"),
        ("--device=gpu", "gpu"),
        ("--num-tokens=1", "--held-out keeps 999"),
    ],
)
def test_the_command_says_what_is_wrong(target, complaint, flag, message):
    assert message in complaint(target, flag, "--held-out=999", "--output-len=4")


def test_the_installed_command_fails_with_one_line(target):
    command = Path(sys.executable).with_name("engine-train-heads")
    flag = f"--output-dir={target / 'config.json'}"
    done = subprocess.run([command, target, flag], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "config.json" in done.stderr


@pytest.fixture
def saved(trained, tmp_path):
    """Gives a trained head's config and tensors, and a function that saves others."""

    def save(config, tensors, file="model.safetensors"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (save_file if file.endswith("safetensors") else torch.save)(tensors, tmp_path / file)
        return {"model": str(tmp_path), "num_speculative_tokens": 3}

    def of(method):
        folder = trained[0] / method
        return (
            json.loads((folder / "config.json").read_text()),
            load_file(folder / "model.safetensors"),
            save,
        )

    return of


@pytest.mark.parametrize(
    ("prefix", "file"), [("", "medusa_lm_head.pt"), ("medusa_head.", "model.safetensors")]
)
def test_medusas_original_format(target, trained, saved, prefix, file):
    _, tensors, save = saved("medusa")
    ids, original = tensors["token_map"], {"lm_head.weight": torch.ones(1)} if prefix else {}
    for head in range(4):  # one more than is asked for, or than the config says
        for part in ("weight", "bias"):
            original[f"{prefix}{head}.0.linear.{part}"] = tensors[
                f"blocks.{head % 3}.layers.0.{part}"
            ].clone()
        whole = torch.zeros(301, 72).index_copy(
            0, ids, tensors[f"lm_heads.{head % 3}.weight"].float()
        )
        original[f"{prefix}{head}.1.weight"] = whole
    config = save({"medusa_num_heads": 2, "medusa_num_layers": 1}, original, file)
    truth = Truth(target, trained[0] / "medusa")
    assert_true(drafts_of(target, config), lambda *args: truth.medusa(*args).nan_to_num(neginf=0))


def test_eagles_original_pickle_with_biases(target, trained, saved):
    config, tensors, save = saved("eagle")
    truth = Truth(target, trained[0] / "eagle")
    for name in ["fc", *(f"layers.0.self_attn.{n}_proj" for n in "qkv")]:
        truth.w[f"{name}.bias"] = tensors[f"{name}.bias"] = 0.05 * torch.randn(
            len(tensors[f"{name}.weight"])
        )
    tensors["layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    assert_true(drafts_of(target, save(config, tensors, "pytorch_model.bin")), truth.eagle)


def test_eagle_as_speculators_saves_it(target, trained, saved):
    layer, tensors, save = saved("eagle")
    config = {"speculators_model_type": "eagle", "transformer_layer_config": layer}
    names = {n: n.replace("layers.0", "transformer").replace("fc.", "fusion_fc.") for n in tensors}
    given = save(config, {names[name]: tensor for name, tensor in tensors.items()})
    assert_true(drafts_of(target, given), Truth(target, trained[0] / "eagle").eagle)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm_output": True}, "norm_output cannot"),
        ({"vocab_size": 9000}, "9,000 tokens, not 301"),
    ],
)
def test_an_eagle_whose_config_does_not_fit_is_refused(target, saved, changes, message):
    config, tensors, save = saved("eagle3")
    with pytest.raises(SetupError, match=message):
        LLM(target, speculative_config=save(config | changes, tensors))


def test_eagle3_as_speculators_saves_it(target, trained, saved):
    layer, tensors, save = saved("eagle3")
    del layer["eagle_aux_hidden_state_layer_ids"]
    config = {"speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"]}
    config |= {"transformer_layer_config": layer, "norm_before_residual": True}
    renamed = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    truth = Truth(target, trained[0] / "eagle3")
    renamed["embed_tokens.weight"] = truth.target.get_input_embeddings().weight.data
    assert_true(drafts_of(target, save(config, renamed)), truth.eagle3, norm_before_residual=True)


def test_eagle3_with_specforges_layer_numbers(target, trained, saved):
    config, tensors, save = saved("eagle3")
    key = "eagle_aux_hidden_state_layer_ids"
    config["eagle_config"] = {key: [layer - 1 for layer in config.pop(key)]}
    assert_true(
        drafts_of(target, save(config, tensors)), Truth(target, trained[0] / "eagle3").eagle3
    )


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_cannot_run_code(target, saved, tmp_path):
    config, tensors, save = saved("eagle")
    given = save(config, tensors | {"x": Runs(str(tmp_path / "ran"))}, "pytorch_model.bin")
    with pytest.raises(SetupError, match="as plain tensors"):
        LLM(target, speculative_config=given)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("method", "changes", "family", "message"),
    [
        (
            "medusa",
            {},
            "gpt2",
            r"does not fit this model: its tensor .* is \[72, 72\], where \[48, 48",
        ),
        ("eagle", {}, "gpt2", "does not fit this model: its tensor 'fc.weight'"),
        ("eagle3", {}, "llama", r"inputs of the layers \[2, 3, 3\], and the model has 2"),
        (
            "eagle3",
            {"input_norm.weight": torch.ones(3)},
            "deep",
            "nothing uses its tensor 'input_norm",
        ),
        (
            "eagle3",
            {"d2t": torch.full((200,), 999)},
            "deep",
            "tokens outside the vocabulary of 301",
        ),
    ],
)
def test_a_head_for_another_model_is_refused(tiny, saved, method, changes, family, message):
    config, tensors, save = saved(method)
    with pytest.raises(SetupError, match=f"^--speculative-config: .*{message}"):
        LLM(tiny(family), speculative_config=save(config, tensors | changes))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{method: ngram}", "it is not JSON"),
        ("lookahead", "speculative_config.method: invalid enum value 'lookahead'"),
        ({}, "give a method, or a model"),
        ({"method": "eagle"}, "the method eagle needs a model"),
        (
            {"method": "ngram", "num_speculative_tokens": 99},
            "num_speculative_tokens: expected int <= 32",
        ),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "is more than"),
        ({"method": "ngram", "disable_by_batch_size": 4}, "unknown field disable_by_batch_size"),
        ({"model": GPT2}, "has another tokenizer"),
    ],
)
def test_a_wrong_config_is_told_why(config, message):
    with pytest.raises(SetupError, match=message):
        LLM("HuggingFaceTB/SmolLM2-135M-Instruct", load_format="dummy", speculative_config=config)


def test_a_head_drafts_for_tensor_and_context_ranks_but_not_for_a_pipeline(target, config_of):
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)

    def tokens(layout, config):
        with started(target, layout, speculative_config=config) as llm:
            results = llm.generate(PROMPTS, params, use_tqdm=False)
            return [r.outputs[0].token_ids for r in results], llm._engine.scheduler.stats

    drafted, stats = tokens("dcp2", config_of("eagle"))
    assert drafted == tokens("", "none")[0]
    assert sum(stats.accepted_tokens) > 0
    with pytest.raises(SetupError, match="eagle does not work with --pipeline-parallel-size"):
        tokens("pp2", config_of("eagle"))
