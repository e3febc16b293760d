"""The formats, names and layouts in which particular families are published."""

import json
import re
import shutil

import pytest
import torch

from tests.quantization import writers
from tests.quantization.test_published import (
    FLOATS,
    FP8_BLOCK,
    FP8_DYNAMIC,
    FP8_STATIC,
    W4A16,
    aligned,
    assert_gives,
    source_of,
)
from tests.quantization.writers import edit_config, logprobs_of, rewrite

__all__ = ["aligned"]

SPARED = "lm_head", r"re:.*\.(gate|router|weights_proj|shared_expert_gate)$"
BLOCKS = FP8_BLOCK | {"weights": FLOATS | {"strategy": "block", "block_structure": [32, 32]}}


def as_fp8(folder, change=lambda scale: scale, **config):
    """Gives the tensors of compressed-tensors the names and the config of `quant_method` fp8."""

    def renamed(name, tensor):
        name = name.replace("input_scale", "activation_scale")
        is_scale = name.endswith("weight_scale")
        return (f"{name}_inv", change(tensor)) if is_scale else (name, tensor)

    rewrite(folder, lambda tensors: dict(renamed(*item) for item in tensors.items()))
    edit_config(folder, quantization_config={"quant_method": "fp8"} | config)


def stacked(tensors, is_transposed):
    """Fuses numbered experts into `gate_up_proj` and `down_proj`, with any scales."""
    kept = {name: t for name, t in tensors.items() if not re.search(r"experts\.\d", name)}
    for name in tensors:
        if found := re.fullmatch(r"(.*experts\.)0\.down_proj\.weight(.*)", name):
            prefix, suffix = found.groups()
            count = sum(bool(re.fullmatch(name.replace("s.0.d", r"s.\d+.d"), n)) for n in tensors)
            for whole, parts in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
                names = [
                    f"{prefix}{i}.{p}_proj.weight{suffix}" for i in range(count) for p in parts
                ]
                stack = torch.cat([tensors[n] for n in names]).unflatten(0, (count, -1))
                kept[f"{prefix}{whole}_proj{suffix}"] = stack.mT if is_transposed else stack
    return kept


def numbered(tensors):
    """Splits transposed stacks into a module for each expert, as llm-compressor does."""
    kept = {name: t for name, t in tensors.items() if not name.endswith("_proj")}
    for name in tensors.keys() - kept.keys():
        prefix, _, whole = name.removesuffix("_proj").rpartition(".")
        for i, matrix in enumerate(tensors[name].mT):
            parts = zip(whole.split("_"), matrix.chunk(whole.count("_") + 1), strict=True)
            kept |= {f"{prefix}.{i}.{part}_proj.weight": rows for part, rows in parts}
    return kept


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("minimax-m2", {"fmt": "float8_e4m3fn"}),
        ("mimo", {"fmt": "e4m3", "store_dtype": "fp8"}),
        ("deepseek3.2", {"fmt": "e4m3", "scale_fmt": "ue8m0"}),
        ("laguna", {}),
    ],
)
def test_fp8_in_blocks(aligned, tmp_path, family, config):
    truth = writers.save_compressed(aligned(family), tmp_path, BLOCKS, ignore=SPARED)
    as_fp8(tmp_path, weight_block_size=[32, 32], activation_scheme="dynamic", **config)
    assert_gives(tmp_path, logprobs_of(truth))


def test_mimos_blocks_start_anew_at_each_head_of_its_keys(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    codes, scales = torch.randn(768, 256).to(torch.float8_e4m3fn), torch.rand(8, 2)
    rewrite(tmp_path, lambda _: {"k_proj.weight": codes, "k_proj.weight_scale": scales})
    as_fp8(tmp_path, weight_block_size=[128, 128])
    rows = scales.repeat_interleave(torch.tensor([128, 64] * 4), 0).repeat_interleave(128, 1)
    part = source_of(tmp_path).read_quantized("k_proj", (768, 256), range(192, 576), range(256))
    assert torch.equal(part.widened(), (codes.float() * rows)[192:576])


def test_modelopts_blocks_have_scales_with_four_axes(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    codes, scales = torch.randn(2, 128, 3, 128).to(torch.float8_e4m3fn), torch.rand(2, 1, 3, 1)
    rewrite(tmp_path, lambda _: {"up.weight": codes.view(256, 384), "up.weight_scale": scales})
    edit_config(tmp_path, quantization_config={"quant_algo": "FP8_PB_WO"})
    got = source_of(tmp_path).read("up.weight", (256, 384))
    assert torch.equal(got, (codes.float() * scales).view(256, 384))


def test_mistral_3_has_one_static_scale_for_each_tensor(tiny, tmp_path):
    truth = writers.save_compressed(tiny("ministral3"), tmp_path, FP8_STATIC)
    as_fp8(tmp_path, torch.squeeze, activation_scheme="static", weight_block_size=None)
    assert_gives(tmp_path, logprobs_of(truth))


def test_kimi_k2_5_packs_only_the_routed_experts_of_its_text_model(aligned, tmp_path):
    spared = *SPARED, "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"
    truth = writers.save_compressed(aligned("deepseek3"), tmp_path, W4A16, ignore=spared)
    rewrite(tmp_path, lambda tensors: {f"language_model.{n}": t for n, t in tensors.items()})
    text = json.loads((path := tmp_path / "config.json").read_text()) | {"model_type": "kimi_k2"}
    wrapper = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    path.write_text(json.dumps(wrapper | {"text_config": text}))
    assert_gives(tmp_path, logprobs_of(truth), layers=slice(1, None))


def test_llama_4_has_a_module_for_each_expert_in_fp8(aligned, tmp_path):
    plain = rewrite(shutil.copytree(aligned("llama4"), tmp_path / "plain"), numbered)
    truth = writers.save_compressed(plain, packed := tmp_path / "fp8", FP8_DYNAMIC, ignore=SPARED)
    assert_gives(packed, logprobs_of(rewrite(truth, lambda ts: stacked(ts, is_transposed=True))))


@pytest.mark.parametrize(("is_transposed", "layout"), [(False, ""), (True, "tp2")])
def test_qwens_experts_may_be_stacks_in_fp8(aligned, tmp_path, is_transposed, layout):
    """Qwen3-VL's are transposed, with their scales."""
    truth = writers.save_compressed(aligned("qwen3-moe"), tmp_path, BLOCKS, ignore=SPARED)
    as_fp8(tmp_path, weight_block_size=[32, 32])
    rewrite(tmp_path, lambda tensors: stacked(tensors, is_transposed))
    assert "model.layers.1.mlp.experts.gate_up_proj_scale_inv" in source_of(tmp_path)
    assert_gives(tmp_path, logprobs_of(truth), layout=layout)
