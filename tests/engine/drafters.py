"""Fixtures: a small target model, and a drafter of each kind for it."""

import functools
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from tests.engine.mtp_heads import save_with_head

QUESTIONS = [f"What is {n} times {n * 7 % 13}?" for n in range(140)]


@pytest.fixture(scope="session")
def target(tiny):
    return tiny("deep")


@pytest.fixture(scope="session")
def trained(target, tmp_path_factory):
    """The folder that the real command has filled, and what it printed."""
    folder = tmp_path_factory.mktemp("heads")
    (folder / "prompts.txt").write_text("\r\n\r\n".join(QUESTIONS * 2), encoding="utf-16")
    flags = f"--output-dir={folder}", f"--prompts={folder / 'prompts.txt'}", "--held-out=12"
    sizes = "--output-len=40", "--epochs=5", "--learning-rate=0.01", "--draft-vocab-size=200"
    command = [sys.executable, "-m", "llm_engine.heads", target, *flags, *sizes]
    command += ["--num-gpu-blocks-override=2048"]
    done = subprocess.run(
        [*command, "--method", "medusa", "eagle", "eagle3"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


@pytest.fixture(scope="session")
def nearly(tmp_path_factory):
    """Gives a draft model that is a model's own copy, disturbed so that it is often wrong."""

    @functools.cache
    def copy_of(folder):
        copy = shutil.copytree(
            folder,
            tmp_path_factory.mktemp("draft") / "model",
            ignore=lambda _, names: [n for n in names if "safetensors" in n],
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.data += 0.06 * parameter.data.std() * torch.randn_like(parameter)
        model.save_pretrained(copy)
        return str(copy)

    return copy_of


@pytest.fixture(scope="session")
def with_head(tiny, tmp_path_factory):
    """Gives a family's small checkpoint with an MTP head. Its own weights are not `tiny`'s."""

    @functools.cache
    def folder_of(family):
        return save_with_head(tiny(family), tmp_path_factory.mktemp("mtp") / family)

    return folder_of


@pytest.fixture(scope="session")
def config_of(request, target, nearly):
    """Gives a method's config, with drafts that do not depend on the machine's speed."""

    def config(method, **more):
        given = {"method": method, "adaptive": False, "num_speculative_tokens": 3} | more
        if method == "ngram":
            return given | {"prompt_lookup_min": 1}
        if method in ("self_draft", "mtp"):
            return given
        if method == "draft_model":
            return given | {"model": nearly(target)}
        return given | {"model": str(request.getfixturevalue("trained")[0] / method)}

    return config
