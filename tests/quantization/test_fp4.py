"""Checkpoints in MXFP4 and NVFP4 give the logprobs of their weights, and stay packed."""

import json
import shutil

import pytest
import torch
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from safetensors.torch import load_file, save_file

from llm_engine import LLM, SetupError
from llm_engine.backends.groups import Group
from llm_engine.backends.quantized import Coding
from llm_engine.layers.sharding import Shard
from llm_engine.models.quantization.rounding import QUANTIZERS
from llm_engine.models.stored_experts import StoredExperts
from llm_engine.models.tensors import Stack, Tensors
from tests.devices import HOST
from tests.models import random_prompts
from tests.parallel.ranks import started
from tests.quantization import test_kv_scales, writers
from tests.quantization.test_published import (
    FP8_DYNAMIC,
    GREEDY,
    aligned,
    assert_gives,
    config_of,
    damage,
    load,
    scores,
    source_of,
)
from tests.quantization.writers import copy_published, edit_config, logprobs_of

__all__ = ["aligned"]

NVFP4, NVFP4A16, MXFP4, MXFP8 = map(PRESET_SCHEMES.get, ["NVFP4", "NVFP4A16", "MXFP4", "MXFP8"])


@pytest.fixture(scope="module")
def gpt_oss(aligned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    return folder, logprobs_of(writers.save_mxfp4(aligned("gpt-oss"), folder))


@pytest.mark.parametrize("layout", ["", "tp2", "tp2 ep"])
def test_gpt_oss_as_transformers_widens_it(gpt_oss, layout):
    assert_gives(*gpt_oss, layout=layout)


@pytest.mark.parametrize("ranks", [4, 8])
def test_ranks_slice_experts_as_wide_as_gpt_osss_between_blocks(tmp_path, ranks):
    tensors, inner = {}, 2880  # a quarter of it is 22.5 blocks
    for name, rows, groups in (("gate_up_proj", 2 * inner, 1), ("down_proj", 32, inner // 32)):
        tensors[f"{name}_blocks"] = torch.randint(256, (2, rows, groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 128, (2, rows, groups), dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "mxfp4"}}')

    def down(group):
        stored = StoredExperts(Tensors(source_of(tmp_path)), Shard(group), 2, 32, inner, False)
        _, (weight, _) = stored.from_stacks("gate_up_proj", "down_proj", True, True)
        assert (weight.coding, weight.order) == (Coding.MXFP4, None)
        return weight.widened()

    parts = [down(Group(rank, ranks)) for rank in range(ranks)]
    assert torch.equal(torch.cat(parts, -1), down(Group()))


def test_gpt_oss_keeps_the_promise_with_four_bits_for_each_weight(gpt_oss):
    folder, expected = gpt_oss
    llm, prompts = LLM(folder, backend=HOST, max_num_batched_tokens=32), random_prompts([50, 3, 21])
    assert (torch.tensor(scores(llm)) - torch.tensor(expected)).abs().median() < 0.03
    together = llm.generate(prompts, GREEDY, use_tqdm=False)
    for prompt, result in zip(prompts, together, strict=True):
        (alone,) = llm.generate([prompt], GREEDY, use_tqdm=False)
        assert alone.outputs[0].logprobs == result.outputs[0].logprobs
    matrix = llm._engine.executor.model.decoder.blocks[0].mlp.experts.up.matrix
    assert matrix.nbytes < 0.8 * matrix.parameters


@pytest.mark.parametrize(
    ("family", "layout", "schemes"),
    [
        ("llama", "nvfp4-pack-quantized", [NVFP4]),
        ("qwen3-moe", "nvfp4-pack-quantized", [NVFP4A16]),
        ("deepseek3", "mxfp4-pack-quantized", [MXFP4]),
        ("llama", "mxfp8-quantized", [MXFP8]),
        (
            "llama",
            "mixed-precision",
            [
                NVFP4 | {"targets": ["re:.*(gate|up)_proj"]},
                MXFP4 | {"targets": ["re:.*down_proj"]},
                FP8_DYNAMIC | {"targets": ["re:.*[qkvo]_proj"]},
            ],
        ),
    ],
)
def test_compressed_tensors(aligned, tmp_path, family, layout, schemes):
    truth = writers.save_compressed(aligned(family), tmp_path, *schemes)
    assert config_of(tmp_path)["format"] == layout
    source = source_of(tmp_path)
    for name, theirs in load_file(truth / "model.safetensors").items():  # which are in bfloat16
        ours = source.read(name, tuple(theirs.shape))
        torch.testing.assert_close(ours, theirs.float(), rtol=2**-7, atol=0)
    widened = writers.rewrite(truth, lambda ts: {n: source.read(n, t.shape) for n, t in ts.items()})
    assert_gives(tmp_path, logprobs_of(widened))


@pytest.mark.parametrize("has_config", [False, True])
def test_modelopts_own_file_may_be_the_only_one_that_tells(tmp_path, has_config):
    """An export of an FP8 model may have kept that model's `quantization_config`."""
    prompt, expected = copy_published("modelopt-nvfp4", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"} if has_config else None)
    assert_gives(tmp_path, expected, prompt)


def test_modelopts_file_may_say_that_nothing_is_quantized(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    own = {"quant_algo": None, "kv_cache_quant_algo": None}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": own}))
    assert load(tmp_path).digest == load(tiny()).digest


def test_modelopt_needs_no_file_of_its_own_and_takes_vllms_name(tmp_path):
    prompt, expected = copy_published("modelopt-nvfp4", tmp_path)
    (tmp_path / "hf_quant_config.json").unlink()
    with started(tmp_path, backend="reference", quantization="modelopt_fp4") as llm:
        assert scores(llm, prompt) == pytest.approx(expected, abs=1e-3)


def test_modelopts_kv_scales_serve_only_the_cache_that_they_are_for(tmp_path):
    copy_published("modelopt-nvfp4", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    stored = [tensors[f"model.layers.0.self_attn.{x}_proj.{x}_scale"].item() for x in "kv"]
    assert test_kv_scales.scales_of(test_kv_scales.load(tmp_path))[0][:, 0].tolist() == stored
    own = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": own}))
    load(tmp_path)
    with pytest.raises(SetupError, match="kv_cache_scheme whose type is 'NVFP4'"):
        test_kv_scales.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("modelopt-nvfp4", "up_proj.weight", lambda t: t[:, 1:], r"\[128, 31\].*\[128, 32\]"),
        ("modelopt-nvfp4", "up_proj.weight_scale", lambda t: t.half(), "torch.float8_e4m3fn"),
        ("modelopt-nvfp4", "up_proj.weight_scale_2", lambda t: None, "no tensor.*weight_scale_2"),
        ("modelopt-nvfp4", "up_proj.weight_scale_2", lambda t: t / 0, "are not finite"),
        ("nvfp4", "up_proj.weight_global_scale", lambda t: t * 0, "weights are divided by it"),
        ("mxfp4", "experts.down_proj_scales", lambda t: t.fill_(255), "are not finite"),
        ("mxfp4", "experts.down_proj_scales", lambda t: None, "no tensor.*down_proj_scales"),
        ("mxfp4", "experts.down_proj_blocks", lambda t: t[1:], r"blocks' is torch.uint8 \[5, 96,"),
    ],
)
def test_a_damaged_tensor_is_named(aligned, tmp_path, name, tensor, change, message):
    if name == "mxfp4":
        writers.save_mxfp4(aligned("gpt-oss"), tmp_path)
    elif name == "nvfp4":
        writers.save_compressed(aligned("llama"), tmp_path, NVFP4)
    else:
        copy_published(name, tmp_path)
    damage(tmp_path, f"mlp.{tensor}", change)
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "attention", "experts"),
    [("mxfp4", None, Coding.MXFP4), ("modelopt-mixed", Coding.FP8, Coding.NVFP4)],
)
def test_random_weights_are_packed_where_the_real_ones_are(
    aligned, tmp_path, name, attention, experts
):
    if name == "mxfp4":
        writers.save_mxfp4(aligned("gpt-oss"), tmp_path)
    else:
        copy_published(name, tmp_path)
    for load_format in ("auto", "dummy"):
        model = LLM(tmp_path, backend="reference", load_format=load_format)._engine.executor.model
        block = model.decoder.blocks[0]
        layers = model.head, block.attention.qkv, block.mlp.experts.down
        stored = [getattr(layer.matrix, "stored", None) for layer in layers]
        assert [each and each.coding for each in stored] == [None, attention, experts]


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_random_weights_take_the_nearest_code(name):
    weight = torch.randn(2, 5, 80, generator=torch.Generator().manual_seed(0))
    rounded = QUANTIZERS[name](weight, weight.device)
    others = [rounded.map(torch.clone) for _ in range(16)]
    for code, other in enumerate(others):
        other.codes.fill_(code)
    errors = torch.stack([(each.widened() - weight).abs() for each in [rounded, *others]])
    torch.testing.assert_close(errors[0], errors.amin(0))
    assert errors[0].norm() < 0.13 * weight.norm()


def test_a_stacks_gates_and_values_may_each_have_a_second_scale(tmp_path):
    """With its outputs before its inputs, as the stacks of newer models are."""
    copy_published("modelopt-nvfp4", tmp_path)
    halves, source = (
        ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"],
        source_of(tmp_path),
    )
    gates, values = (source.read(f"{half}.weight", (128, 64)) for half in halves)

    def stacks(tensors):
        def stack(suffix):
            parts = [tensors[f"{half}.weight{suffix}"] for half in halves]
            return torch.cat([part.reshape(-1, *part.shape[1:]) for part in parts] * 2).unflatten(
                0, (2, -1)
            )

        factors = stack("_scale_2") * torch.tensor([[1, 1], [2, 4]])
        return {"up": stack(""), "up_weight_scale": stack("_scale"), "up_weight_scale_2": factors}

    source = source_of(writers.rewrite(tmp_path, stacks))
    got = source.read_stacked(Stack("up", (2, 256, 64)), 1, range(256), range(64))
    assert torch.equal(got.widened(), torch.cat([2 * gates, 4 * values]))
