"""DeepSeek's keys of config.json, and its routers' precision."""

import json

import pytest
import torch
import transformers

from llm_engine import SetupError
from llm_engine.backends.registry import create_backend
from llm_engine.models.base import find_model
from llm_engine.models.loading import ModelLoader
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.devices import HOST
from tests.engine.test_kernels import fetch
from tests.quantization import writers

OPTIONAL = ["n_shared_experts", "first_k_dense_replace", "n_group", "topk_group", "norm_topk_prob"]
OPTIONAL += ["routed_scaling_factor", "max_position_embeddings", "rms_norm_eps", "attention_bias"]
OPTIONAL += ["tie_word_embeddings"]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("version", [2, 3])
def test_absent_keys_have_the_defaults_of_transformers(tiny, version):
    given = {k: v for k, v in config_of(tiny(f"deepseek{version}")).items() if k not in OPTIONAL}
    ours, theirs = find_model(given)[1], getattr(transformers, f"DeepseekV{version}Config")()
    assert {k: getattr(ours, k) for k in OPTIONAL} == {k: getattr(theirs, k) for k in OPTIONAL}


@pytest.mark.parametrize(
    ("version", "key", "value"),
    [
        (2, "topk_method", "noaux_tc"),
        (2, "scoring_func", "sigmoid"),
        (2, "norm_topk_prob", True),
        (3, "scoring_func", "softmax"),
        (3, "topk_method", "greedy"),
        (3, "rope_interleave", False),
        (3, "moe_layer_freq", 2),
    ],
)
def test_another_way_to_route_or_rotate_is_refused_by_name(tiny, version, key, value):
    with pytest.raises(SetupError, match=key):
        find_model(config_of(tiny(f"deepseek{version}")) | {key: value})


@pytest.mark.parametrize("is_published", [False, True])
def test_quantizing_a_model_adds_no_error_to_its_router(tiny, tmp_path, is_published):
    plain = folder = tiny("deepseek3")
    settings = EngineSettings(backend=HOST, quantization=None if is_published else "int4")
    if is_published:  # its router too
        scheme = {"weights": {"num_bits": 8, "strategy": "channel"}}
        plain = writers.save_compressed(plain, folder := tmp_path, scheme, ignore=())
    backend = create_backend(settings, torch.bfloat16)
    blocks = ModelLoader(ModelFiles(str(folder)), settings).load(backend, id).model.decoder.blocks
    theirs = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    x = torch.randn(5, theirs.config.hidden_size, generator=torch.Generator().manual_seed(0))
    (got,) = fetch(backend, blocks[1].mlp.router(x))
    torch.testing.assert_close(got, x @ theirs.model.layers[1].mlp.gate.weight.T)
