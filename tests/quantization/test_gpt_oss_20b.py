"""gpt-oss-20b's shape with random weights: 13.8 GB of files, and about as much memory."""

import json
import math
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
import transformers
from safetensors.torch import save_file

from llm_engine.bench.plan import plan
from llm_engine.bench.settings import PlanSettings
from llm_engine.models.loading import ModelLoader
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.models import save_tokenizer
from tests.quantization.writers import MXFP4_CONFIG, edit_config

CONFIG = transformers.GptOssConfig(
    num_hidden_layers=24, num_local_experts=32, architectures=["GptOssForCausalLM"]
)
TENSOR_BYTES = 13_761_264_768  # `total_size` in the published model.safetensors.index.json
SERVE = """
import json, resource, sys, time
from llm_engine import LLM, SamplingParams

began = time.monotonic()
llm = LLM(sys.argv[1], backend="cpu")
loaded = time.monotonic()
params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
(output,) = llm.generate([list(range(24))], params, use_tqdm=False)[0].outputs
report = {
    "peak": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    "logprobs": [row[t].logprob for row, t in zip(output.logprobs, output.token_ids)],
    "seconds": [loaded - began, time.monotonic() - loaded],
}
print(json.dumps(report))
"""


def save_config(folder):
    CONFIG.save_pretrained(folder)
    edit_config(folder, quantization_config=MXFP4_CONFIG, dtype="bfloat16")
    return folder


def random_tensors(name, shape):
    if not name.endswith("_proj"):
        middle = 1 if "norm" in name else 0
        return {
            name: torch.empty(shape, dtype=torch.bfloat16).uniform_(middle - 0.03, middle + 0.03)
        }
    count, inputs, outputs = shape
    groups = count, outputs, inputs // 32
    words = torch.empty((*groups, 2), dtype=torch.int64).random_(-(2**63), None)
    scales = torch.randint(118, 122, groups, dtype=torch.uint8)
    return {f"{name}_blocks": words.view(torch.uint8), f"{name}_scales": scales}


@pytest.fixture
def folder(tmp_path):
    """With a file for each of transformers' tensors, so that writing needs little memory."""
    if min(psutil.virtual_memory().available, shutil.disk_usage(tmp_path).free) < 17e9:
        pytest.skip("it needs 17 GB of memory and of disk")
    with torch.device("meta"):
        shapes = transformers.GptOssForCausalLM(CONFIG).state_dict()
    torch.manual_seed(0)
    files, size = {}, 0
    for i, (name, meta) in enumerate(shapes.items()):
        save_file(tensors := random_tensors(name, meta.shape), tmp_path / f"{i}.safetensors")
        files |= dict.fromkeys(tensors, f"{i}.safetensors")
        size += sum(tensor.nbytes for tensor in tensors.values())
    assert size == TENSOR_BYTES
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    save_tokenizer(save_config(tmp_path))
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_its_size_is_known_from_its_config(tmp_path):
    loader = ModelLoader(ModelFiles(str(save_config(tmp_path))), EngineSettings())
    assert loader.outline().weight_bytes(loader.quantization.widths(2)) == TENSOR_BYTES
    bench = PlanSettings(gpu="H100", num_gpus=1, streams=8)
    (row,) = plan(str(tmp_path), EngineSettings(), bench, ())["estimates"]
    assert row["weight_bytes"] == TENSOR_BYTES


@pytest.mark.large
@pytest.mark.timeout(3000)
def test_it_loads_and_decodes_in_little_more_memory_than_its_files(folder):
    done = subprocess.run([sys.executable, "-c", SERVE, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(report := json.loads(done.stdout.splitlines()[-1]))
    assert len(report["logprobs"]) == 16
    assert all(-math.log(CONFIG.vocab_size) < each < 0 for each in report["logprobs"])
    assert report["peak"] < 1.3 * TENSOR_BYTES
