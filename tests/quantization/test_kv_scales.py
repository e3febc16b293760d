"""A checkpoint's scales for the 8-bit KV cache, against compressed-tensors' own arithmetic."""

import functools
import shutil

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from llm_engine import LLM, SamplingParams, SetupError
from llm_engine.backends.reference import ReferenceBackend
from llm_engine.models.loading import ModelLoader
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.devices import HOST
from tests.parallel.ranks import started
from tests.quantization.test_published import config_of, scores
from tests.quantization.writers import PROMPT, edit_config

SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor"}
LAYER = "model.layers.0.self_attn."


@pytest.fixture(scope="module")
def scaled(tiny, tmp_path_factory):
    """A folder whose keys and values are far beyond 448, and the library's logprobs for it."""

    @functools.cache
    @torch.no_grad()
    def of(strategy="tensor"):
        folder = shutil.copytree(tiny(), tmp_path_factory.mktemp(strategy), dirs_exist_ok=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        scheme = SCHEME | {"strategy": strategy}
        config = QuantizationConfig(config_groups={}, kv_cache_scheme=scheme)
        apply_quantization_config(model, config)
        generator = torch.Generator().manual_seed(0)
        for attention in (layer.self_attn for layer in model.model.layers):
            for name, factor in {"q": 1e-3, "k": 1e3, "v": 1e3, "o": 1e-3}.items():
                getattr(attention, f"{name}_proj").weight.mul_(factor)
            for scale in (attention.k_scale, attention.v_scale):
                scale.uniform_(20, 60, generator=generator)
        ids = torch.tensor(PROMPT)
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        for old in folder.glob("*.safetensors*"):
            old.unlink()
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")
        ModelCompressor.from_pretrained_model(model).update_config(folder)
        return folder, logprobs[:, 0]

    return of


def changed(folder, into, change):
    shutil.copytree(folder, into, dirs_exist_ok=True)
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(tensors, into / "model.safetensors")
    return into


def load(folder, kv_cache_dtype="fp8", kind=ReferenceBackend):
    settings = EngineSettings(kv_cache_dtype=kv_cache_dtype)
    return ModelLoader(ModelFiles(str(folder)), settings).load(kind(settings, torch.float32), id)


def scales_of(loaded):
    return [block.attention.kv_scales for block in loaded.model.decoder.blocks]


def error(folder, expected, layout="", **settings):
    """The median, since an entry that rounds the other way moves a few tokens."""
    with started(folder, layout, **settings) as llm:
        return (torch.tensor(scores(llm)) - expected).abs().median()


@pytest.mark.parametrize(
    ("strategy", "backend", "layout"),
    [("tensor", "reference", ""), ("attn_head", HOST, ""), ("attn_head", HOST, "tp2")],
)
def test_the_logprobs_are_those_of_compressed_tensors(scaled, strategy, backend, layout):
    with capture_logs() as logs:
        assert error(*scaled(strategy), layout, backend=backend, kv_cache_dtype="fp8") < 1e-4
    assert not any("no scales" in line["event"] for line in logs)


def test_without_them_it_is_far_off_and_warns_once(scaled, tmp_path):
    folder, expected = scaled()
    changed(folder, tmp_path, lambda ts: {n: t for n, t in ts.items() if "_scale" not in n})
    with capture_logs() as logs:
        assert error(tmp_path, expected, kv_cache_dtype="fp8") > 0.1
        load(tmp_path, "auto")
    assert sum("no scales" in line["event"] for line in logs) == 1


@pytest.mark.parametrize(
    "name", ["{}_proj.{}_scale", "qkv_proj.{}_scale", "{}_proj.output_scale", "kv_scale"]
)
def test_other_writers_names(scaled, tmp_path, name):
    def renamed(tensors):
        for kind in "vk":
            tensors[LAYER + name.replace("{}", kind)] = tensors.pop(f"{LAYER}{kind}_scale")[0]
        return tensors

    folder, _ = scaled()
    expected, got = (scales_of(load(f))[0] for f in (folder, changed(folder, tmp_path, renamed)))
    assert torch.equal(got, expected[[0, 0]] if name == "kv_scale" else expected)


def test_they_count_in_the_digest_whether_or_not_the_cache_uses_them(scaled, tmp_path):
    folder, _ = scaled()
    changed(folder, tmp_path, lambda ts: ts | {f"{LAYER}v_scale": torch.tensor([3.0])})
    wide = load(folder, "auto")
    assert wide.digest == load(folder).digest != load(tmp_path).digest
    assert set(scales_of(wide)) == {None}


def test_a_backend_that_replaces_an_attention_op_gets_none(scaled):
    class Plugin(ReferenceBackend):
        def attention(self, queries, batch, cache):
            return super().attention(queries, batch, cache)

    with capture_logs() as logs:
        assert set(scales_of(load(scaled()[0], kind=Plugin))) == {None}
    assert [line["cause"] for line in logs] == ["the backend cannot apply them"]


@pytest.mark.parametrize(
    "change",
    [
        {"type": "int"},
        {"num_bits": 4},
        {"symmetric": False},
        {"dynamic": True},
        {"strategy": "group"},
    ],
    ids=str,
)
def test_another_scheme_is_refused_by_name_unless_the_cache_is_wide(scaled, tmp_path, change):
    changed(scaled()[0], tmp_path, dict)
    config = config_of(tmp_path) | {"kv_cache_scheme": SCHEME | change}
    edit_config(tmp_path, quantization_config=config)
    ((key, value),) = change.items()
    with pytest.raises(SetupError, match=f"kv_cache_scheme whose {key} is {value!r}"):
        load(tmp_path)
    load(tmp_path, "auto")


@pytest.mark.parametrize(
    ("family", "scales", "message"),
    [
        ("llama", {"k": [1.0]}, "lacks.*v_scale"),
        ("llama", {"k": [1.0] * 7, "v": [1.0]}, r"k_scale', which is torch.float32 \[7\]"),
        ("llama", {"k": [1], "v": [1.0]}, "k_scale', which is torch.int64"),
        ("llama", {"k": [1.0], "v": [0.0]}, "v_scale', which has values that are not positive"),
        ("llama", {"k": [torch.inf], "v": [1.0]}, "not positive and finite"),
        ("deepseek3", {"k": [1.0], "v": [1.0]}, "k_scale', since it is a scale of latent"),
    ],
)
def test_a_scale_that_cannot_be_applied_is_named(tiny, tmp_path, family, scales, message):
    shutil.copytree(
        tiny(family), tmp_path, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True
    )
    tensors = {
        n: t for path in tiny(family).glob("*.safetensors") for n, t in load_file(path).items()
    }
    tensors |= {f"{LAYER}{kind}_scale": torch.tensor(values) for kind, values in scales.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_values_beyond_the_default_cache_end_the_request(scaled, tmp_path, quantization):
    name = f"{LAYER}v_proj.weight"
    changed(scaled()[0], tmp_path, lambda ts: ts | {name: ts[name] * 1e3})
    one = SamplingParams(max_tokens=1)

    def reason(dtype):
        llm = LLM(tmp_path, dtype=dtype, quantization=quantization)
        return llm.generate([PROMPT], one, use_tqdm=False)[0].outputs[0].finish_reason

    assert (reason("bfloat16"), reason("float32")) == ("error", "length")
