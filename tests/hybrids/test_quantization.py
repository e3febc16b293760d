"""Hybrids with weights that are rounded on load, calibrated or published, and with 8-bit KV."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llm_engine import LLM, SetupError
from llm_engine.backends.registry import create_backend
from llm_engine.models.calibration import text
from llm_engine.models.loading import ModelLoader
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.engine.test_same_tokens import PARAMS, PROMPTS, bits, run
from tests.parallel.ranks import started
from tests.quantization import test_published as published
from tests.quantization import writers
from tests.quantization.test_engine import distance, scores


@pytest.mark.parametrize(
    ("family", "name", "most"),
    [("nemotron-h-moe", "int8", 0.05), ("qwen3.5", "fp8", 0.3), ("jamba", "int4", 0.6)],
)
def test_a_rounded_hybrid_is_near_the_original_and_keeps_the_promise(tiny, family, name, most):
    settings = {"quantization": name, "calibration_tokens": 0}
    llm = LLM(tiny(family), speculative_config="none", enable_prefix_caching=False, **settings)
    mixer = llm._engine.executor.model.decoder.blocks[0].attention
    assert mixer.states
    assert mixer.output.matrix.format.startswith(name)
    assert 0 < distance(scores(llm), scores(LLM(tiny(family)))) < most
    oracle = LLM(tiny(family), backend="reference", **settings)
    assert distance(scores(llm), scores(oracle)) < max(0.03, most / 5)
    alone = bits(run(llm, prompt, p)[0] for prompt, p in zip(PROMPTS, PARAMS, strict=True))
    llm = LLM(tiny(family), max_num_batched_tokens=37, **settings)
    first, again = run(llm), run(llm)
    assert bits(first) == bits(again) == alone
    assert again[0].num_cached_tokens > 200


def test_an_8_bit_cache_rounds_keys_and_values_and_no_state(tiny):
    def moved(family):
        exact, rounded = (LLM(tiny(family), kv_cache_dtype=dtype) for dtype in ("auto", "fp8"))
        first, again = run(rounded), run(rounded)
        assert bits(first) == bits(again)
        assert again[0].num_cached_tokens > 200
        return float((scores(rounded) - scores(exact)).abs().mean())

    assert moved("mamba2") == 0
    assert 0 < moved("granite-hybrid") < 0.1


@pytest.mark.parametrize("family", ["granite-hybrid"])
@torch.no_grad()
def test_calibration_writes_its_text_with_the_models_own_scores(tiny, family, monkeypatch):
    """Each state is carried from token to token, and the second eight begin with none."""
    settings, steps, sample = EngineSettings(fp32_products=True), [], text._sample

    def noting(logits, generator):
        steps.append(logits.clone())
        return sample(logits, generator)

    monkeypatch.setattr(text, "_sample", noting)
    loader = ModelLoader(ModelFiles(str(tiny(family))), settings)
    ours = loader.load(create_backend(settings, torch.float32), lambda size: None).model
    inputs = text.write_text(ours, 16, 6, None).view(16, 6, -1)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tiny(family))
    inputs /= getattr(theirs.config, "embedding_multiplier", 1)
    logits = torch.stack(steps).view(2, 6, 8, -1).transpose(1, 2).flatten(0, 1)
    expected = theirs(inputs_embeds=inputs).logits.log_softmax(-1)
    torch.testing.assert_close(logits.log_softmax(-1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "scheme", "plain", "layout"),
    [
        ("lfm2-moe", published.W8A8, r"layers\.2\.conv\..*", ""),
        ("granite-hybrid", published.FP8_DYNAMIC, r"router\.layer|2\.mamba\.in_proj", ""),
        ("nemotron-h-moe", published.FP8_BLOCK, r"fc\d_latent_proj", "tp2"),
        ("jamba", published.W8A8, "router|dt_proj", ""),
    ],
)
def test_a_published_hybrid_may_leave_some_modules_unquantized(
    tiny, tmp_path, family, scheme, plain, layout
):
    ignore = ["lm_head", rf"re:.*\.(gate|{plain})$"]
    widened = writers.save_compressed(tiny(family), tmp_path, scheme, ignore=ignore)
    with started(tmp_path, layout, **published.EXACT) as llm:
        assert published.scores(llm) == pytest.approx(writers.logprobs_of(widened), abs=1e-3)
        executor = llm._engine.executor
        mixer = getattr(executor, "runner", executor).model.decoder.blocks[0].attention
    assert mixer.output.matrix.nbytes < 2 * mixer.output.matrix.parameters


def reshape_experts(folder, change):
    tensors = load_file(path := folder / "model.safetensors")
    experts = {name: change(t) for name, t in tensors.items() if "block_sparse_moe." in name}
    save_file(
        tensors | {n: t for n, t in experts.items() if "_linear" in n}, path, {"format": "pt"}
    )


def test_granites_experts_may_be_quantized_as_stacks(tiny, tmp_path):
    """llm-compressor rounds each stack as one matrix, and then gives its tensors an axis back."""
    plain, packed = shutil.copytree(tiny("granite-hybrid"), tmp_path / "plain"), tmp_path / "packed"
    reshape_experts(plain, lambda t: t.flatten(0, -2))
    ignore = "lm_head", "re:.*router.*"
    widened = writers.save_compressed(plain, packed, published.FP8_DYNAMIC, ignore=ignore)
    with pytest.raises(SetupError, match=r"input_linear.weight' is .* calls for .*\[5, 200, 72\]"):
        LLM(packed)
    for folder in packed, widened:
        reshape_experts(folder, lambda t: t.unflatten(0, (5, -1)))
    for layout in "", "tp2":
        with started(packed, layout, **published.EXACT) as llm:
            assert published.scores(llm) == pytest.approx(writers.logprobs_of(widened), abs=1e-3)
            published.assert_packed(llm)


@pytest.mark.parametrize(
    ("family", "settings", "spared"),
    [
        ("qwen3-next", {"quantization": "int4", "calibration_tokens": 1024}, 2 * 6),
        ("qwen3.5", {"quantization": "fp8"}, 2 * 6),
        ("kimi-linear", {"quantization": "int8"}, 2 * 20 + 3),
        ("mamba2", {"quantization": "int4", "calibration_tokens": 1024}, 6),
        ("granite-hybrid", {"quantization": "int8"}, 6),
    ],
)
def test_rounding_spares_a_delta_nets_gates_and_mamba_2s_time_steps(tiny, family, settings, spared):
    def inputs(llm):
        return llm._engine.executor.model.decoder.blocks[0].attention.inputs.layers

    rounded, original = LLM(tiny(family), **settings), LLM(tiny(family))
    (large, small), (whole,) = inputs(rounded), inputs(original)
    assert large.matrix.format.startswith(settings["quantization"])
    assert (small.outputs, small.matrix.format) == (spared, whole.matrix.format)
    assert 0 < distance(scores(rounded), scores(original)) < 0.6
