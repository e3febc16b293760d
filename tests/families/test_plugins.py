"""The example plugin, built and installed as any outside package would be."""

import shutil
import subprocess
import sys

import transformers

from llm_engine import LLM
from tests.engine.test_models import assert_greedy_output_is_equal
from tests.families.test_decoders import saved
from tests.models import LLAMA


def test_a_package_adds_a_model_and_a_backend(tmp_path, pytestconfig, monkeypatch):
    root, site = pytestconfig.rootpath, tmp_path / "site"
    uv = shutil.which("uv") or root / ".tools/bin/uv"
    install = [uv, "pip", "install", "--python", sys.executable, "--target", site]
    subprocess.run([*install, root / "examples/plugin"], check=True)
    monkeypatch.syspath_prepend(site)
    config = transformers.SmolLM3Config(**LLAMA, no_rope_layers=[1, 0], pad_token_id=None)
    folder = saved(config, tmp_path / "model")
    assert_greedy_output_is_equal(folder)  # captured, on the cpu backend
    assert_greedy_output_is_equal(folder, backend="counting")
    llm = LLM(folder, backend="counting")
    llm.generate("a", use_tqdm=False)
    assert type(llm._engine.executor.model).__module__ == "example_plugin"
    assert llm._engine.executor.backend.multiplications > 0
