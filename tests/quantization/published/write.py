"""Quantizes small seeded models with libraries that cannot be among our dependencies.

    python write.py NAME...

writes the folders beside it, each in an environment with the versions in its truth.json. That file
has the logprobs that transformers gives in float32, with the weights as the library widens them.
"""

import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

SIZES = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 256,
}
MODELS = {
    "llama": partial(transformers.LlamaConfig, **SIZES),
    "qwen2": partial(transformers.Qwen2Config, **SIZES),
    "mixtral": partial(
        transformers.MixtralConfig, **SIZES | {"intermediate_size": 64}, num_local_experts=3
    ),
    "gpt-oss": partial(
        transformers.GptOssConfig,
        **SIZES | {"intermediate_size": 64},
        head_dim=16,
        num_local_experts=3,
        num_experts_per_tok=2,
        sliding_window=16,
    ),
    "gpt2": partial(
        transformers.GPT2Config, 264, 80, 64, 1, 4, 128, bos_token_id=256, eos_token_id=256
    ),
}
TOKENS = torch.randint(256, (33, 64), generator=torch.Generator().manual_seed(1))
PROMPT, SAMPLES = TOKENS[0], TOKENS[1:]
BATCHES = [{"input_ids": row[None], "attention_mask": torch.ones(1, 64).long()} for row in SAMPLES]


def autoawq(plain, out):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(plain, device_map="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    config = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    model.quantize(
        tokenizer, config, calib_data=SAMPLES.tolist(), max_calib_seq_len=64, apply_clip=False
    )
    model.save_quantized(out)
    return ["autoawq"], {
        name: dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, 32).T
        for name, own in model.model.named_modules()
        if hasattr(own, "qweight")
    }


def autogptq(plain, out, **config):
    torch.cuda.synchronize = lambda: None  # it calls this even where there is no GPU
    from auto_gptq import AutoGPTQForCausalLM, BaseQuantizeConfig
    from auto_gptq.modeling import _base

    _base.CUDA_0 = torch.device("cpu")
    torch.cuda.is_available, has_gpu = lambda: True, torch.cuda.is_available
    model = AutoGPTQForCausalLM.from_pretrained(plain, BaseQuantizeConfig(**config))
    torch.cuda.is_available = has_gpu
    model.quantize(BATCHES, cache_examples_on_gpu=False)
    model.save_quantized(out)
    next(Path(out).glob("*.safetensors")).rename(Path(out) / "model.safetensors")
    weights = {}
    for name, own in model.model.named_modules():
        if hasattr(own, "qweight"):
            own.scales, own.bias = own.scales.float(), None
            weights[name] = own(torch.eye(own.infeatures)).T
    return ["auto-gptq"], weights


def gptqmodel(plain, out, **config):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(plain, QuantizeConfig(**config, device="cpu", offload_to_disk=False))
    model.quantize(BATCHES, backend=BACKEND.TORCH)
    model.save(out)
    model, weights = GPTQModel.load(out, backend=BACKEND.TORCH, device="cpu", dtype=torch.half), {}
    for name, own in model.model.named_modules():
        if hasattr(own, "qweight"):
            own.scales = own.scales.float()
            weights[name] = own.dequantize_weight().T
    return ["gptqmodel"], weights


def llmcompressor(plain, out, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"], actorder="group")
    data = Dataset.from_dict({"input_ids": SAMPLES.tolist(), "attention_mask": [[1] * 64] * 32})
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.half)
    oneshot(model=model, dataset=data, recipe=recipe, num_calibration_samples=32, pipeline="basic")
    model.save_pretrained(out, save_compressed=True)
    tensors, widened = load_file(Path(out) / "model.safetensors"), {}
    packer = BaseCompressor.load_from_registry("pack-quantized")
    for name in [key.rpartition(".")[0] for key in tensors if key.endswith("weight_packed")]:
        own = {k.rpartition(".")[2]: v for k, v in tensors.items() if k.startswith(f"{name}.")}
        own["weight_scale"] = own["weight_scale"].float()
        widened[name] = packer.decompress_weight(own, scheme.weights)
    return ["llmcompressor", "compressed-tensors"], widened


def modelopt(plain, out, recipe, *changes):
    """`recipe` is a name in the library. Each change is another, or sets some quantizers to FP8."""
    torch.jit.script = getattr(torch.jit, "script", lambda function: function)
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    config = copy.deepcopy(getattr(quantization, recipe))
    for change in changes:
        fp8 = [{"quantizer_name": change, "cfg": {"num_bits": (4, 3), "axis": None}}]
        config["quant_cfg"] += fp8 if "*" in change else getattr(quantization, change)["quant_cfg"]
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.half)
    quantization.quantize(model, config, lambda model: [model(**batch) for batch in BATCHES])
    export_hf_checkpoint(model, export_dir=out)
    tensors, widened = load_file(Path(out) / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        module, scale = name[: -len(".weight_scale")], tensors[name]
        codes = tensors.get(f"{module}.weight", tensors.get(module))
        if codes.dtype != torch.uint8:
            widened[module] = FP8QTensor(codes.shape, torch.float, codes).dequantize(scale=scale)
            continue
        turned = (lambda t: t.mT.contiguous()) if codes.dim() == 3 else (lambda t: t)
        shape = torch.Size([*turned(codes).shape[:-1], 2 * turned(codes).shape[-1]])
        scales = {"scale": turned(scale), "double_scale": tensors[f"{name}_2"]}
        packed = NVFP4QTensor(shape, torch.float, turned(codes))
        widened[module] = turned(packed.dequantize(**scales, block_sizes={-1: 16}))
    return ["nvidia-modelopt"], widened


_GPTQ = {"bits": 4, "group_size": 32, "desc_act": False}
_DOWN = {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}, r"-:.*\.o_proj": {}}
CHECKPOINTS = {
    "awq": ("qwen2", autoawq),
    "awq-moe": ("mixtral", autoawq),
    "autogptq-act-order": ("llama", partial(autogptq, **_GPTQ | {"desc_act": True, "sym": False})),
    "autogptq-8-bits-gpt2": ("gpt2", partial(autogptq, bits=8, group_size=-1, desc_act=False)),
    "gptqmodel-v1": ("llama", partial(gptqmodel, **_GPTQ, sym=False, dynamic=_DOWN)),
    "gptqmodel-v2-act-order": (
        "qwen2",
        partial(
            gptqmodel,
            **_GPTQ | {"desc_act": True, "act_group_aware": False},
            sym=False,
            format="gptq_v2",
        ),
    ),
    "llmcompressor-act-order": (
        "llama",
        partial(llmcompressor, num_bits=4, strategy="group", group_size=32),
    ),
    "modelopt-nvfp4": ("llama", lambda *at: modelopt(*at, "NVFP4_DEFAULT_CFG", "FP8_KV_CFG")),
    "modelopt-mixed": (
        "gpt-oss",
        lambda *at: modelopt(*at, "NVFP4_EXPERTS_ONLY_CFG", "*self_attn*weight_quantizer"),
    ),
}


@torch.no_grad()
def save_plain(family, folder, has_positive_row):
    """Such a row's zeros are 0, which GPTQ's first version stores by a borrow from the next."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(MODELS[family]())
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if parameter.dim() == 1 and name.endswith("weight") else 0.0, 0.15)
        if has_positive_row and name.endswith("up_proj.weight"):
            parameter[3] = parameter[3].abs() + 0.1
    model.half().save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"t{i}": i for i in range(264)}, "t0")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="t256", pad_token="t257"
    ).save_pretrained(folder)


@torch.no_grad()
def write(name):
    (family, quantize), folder = CHECKPOINTS[name], Path(__file__).parent / name
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as out:
        save_plain(family, plain, name.startswith("gptqmodel"))
        libraries, widened = quantize(plain, out)
        folder.mkdir(exist_ok=True)
        for file in ("config.json", "hf_quant_config.json", "model.safetensors"):
            if (Path(out) / file).exists():
                shutil.copyfile(Path(out) / file, folder / file)
    config = json.loads((folder / "config.json").read_text())
    config.pop("_name_or_path", None)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    stored = load_file(folder / "model.safetensors")  # AWQ changes the norms too
    for key, weight in widened.items():  # a stack of experts is no module
        stored[key if key in stored else f"{key}.weight"] = weight.T if family == "gpt2" else weight
    model = transformers.AutoModelForCausalLM.from_config(MODELS[family]()).eval()
    missing = model.load_state_dict(stored, strict=False).missing_keys
    assert len(missing) <= 1, missing  # one of the two tied tables
    scores = model(PROMPT[None]).logits[0, :-1].log_softmax(-1).gather(1, PROMPT[1:, None])[:, 0]
    truth = {
        "written_by": {each: version(each) for each in [*libraries, "transformers", "torch"]},
        "prompt": PROMPT.tolist(),
        "logprobs": [round(score, 6) for score in scores.tolist()],
    }
    (folder / "truth.json").write_text(json.dumps(truth) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
