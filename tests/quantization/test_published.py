"""Checkpoints that their formats' own libraries wrote give the logprobs of their own weights."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_engine import LLM, SamplingParams, SetupError
from llm_engine.backends.registry import create_backend
from llm_engine.models import checkpoint
from llm_engine.models.checkpoint import Checkpoint
from llm_engine.models.loading import ModelLoader
from llm_engine.models.quantization.registry import Quantization, read_config
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.families.checkpoints import asking, picture
from tests.parallel.ranks import assert_alike, started
from tests.quantization import writers
from tests.quantization.writers import PROMPT, copy_published, edit_config, logprobs_of

COMMITTED = [
    "awq",
    "awq-moe",
    "autogptq-act-order",
    "autogptq-8-bits-gpt2",
    "gptqmodel-v1",
    "gptqmodel-v2-act-order",
    "llmcompressor-act-order",
    "modelopt-nvfp4",
    "modelopt-mixed",
]
EXACT = {"backend": "reference", "speculative_config": "none"}
GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=1)

GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
CHANNELS = {"num_bits": 8, "strategy": "channel"}
FLOATS = {"num_bits": 8, "type": "float"}
TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
W4A16 = {"weights": GROUPS}
W4A16_ASYM = {"weights": GROUPS | {"symmetric": False}}
W8A8 = {"weights": CHANNELS, "input_activations": TOKENS}
FP8_STATIC = {"weights": FLOATS | {"strategy": "tensor"}, "input_activations": FLOATS}
FP8_DYNAMIC = {"weights": FLOATS | CHANNELS, "input_activations": FLOATS | TOKENS}
FP8_BLOCK = FP8_DYNAMIC | {"weights": FLOATS | {"strategy": "block", "block_structure": [48, 64]}}


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    return functools.cache(lambda name: writers.save_aligned(name, tmp_path_factory.mktemp(name)))


def scores(llm, prompt=PROMPT):
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    rows = llm.generate([prompt], params, use_tqdm=False)[0].prompt_logprobs[1:]
    return [row[token].logprob for row, token in zip(rows, prompt[1:], strict=True)]


def assert_gives(folder, expected, prompt=PROMPT, layout="", layers=slice(None)):
    with started(folder, layout, **EXACT) as llm:
        assert scores(llm, prompt) == pytest.approx(expected, abs=1e-3)
        assert_packed(llm, layers)


def assert_packed(llm, layers=slice(None)):
    """With padding and scales, which weigh much in so small a model, it is under 16 bits."""
    executor = llm._engine.executor
    for block in getattr(executor, "runner", executor).model.decoder.blocks[layers]:
        matrix = getattr(block.mlp, "experts", block.mlp).up.matrix
        assert matrix.nbytes < 1.7 * matrix.parameters


def source_of(folder):
    files = ModelFiles(str(folder))
    return Quantization.of(read_config(files), None, False).source(Checkpoint(files))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", COMMITTED)
def test_checkpoints_as_their_libraries_wrote_them(tmp_path, name):
    prompt, expected = copy_published(name, tmp_path)
    assert_gives(tmp_path, expected, prompt)
    indices = [t for k, t in load_file(tmp_path / "model.safetensors").items() if "g_idx" in k]
    assert any((index.diff() < 0).any() for index in indices) == ("act-order" in name)


@pytest.mark.parametrize("name", COMMITTED)
def test_the_default_backend_runs_them(tmp_path, name):
    """It may round activations to 8 bits. A weight that is read wrongly is off by about 1."""
    prompt, expected = copy_published(name, tmp_path)
    errors = torch.tensor(scores(LLM(tmp_path), prompt)) - torch.tensor(expected)
    assert errors.abs().median() < 0.03


@pytest.mark.parametrize(
    ("family", "is_aligned", "layout", "schemes"),
    [
        ("llama", True, "pack-quantized", [W4A16]),
        ("qwen3-moe", True, "pack-quantized", [W4A16_ASYM]),
        ("llama", True, "pack-quantized", [{"weights": W4A16_ASYM["weights"] | {"num_bits": 8}}]),
        ("llama", True, "pack-quantized", [{"weights": GROUPS | {"group_size": 16}}]),
        ("phi3", False, "pack-quantized", [{"weights": CHANNELS}]),
        (
            "llama",
            False,
            "pack-quantized",
            [{"weights": CHANNELS | {"num_bits": 4, "symmetric": False}}],
        ),
        ("mixtral", False, "int-quantized", [W8A8]),
        ("llama", False, "int-quantized", [W8A8 | {"weights": {"symmetric": False}}]),
        ("llama", False, "float-quantized", [FP8_STATIC]),
        ("gemma3", False, "float-quantized", [FP8_DYNAMIC]),
        ("deepseek3", False, "float-quantized", [FP8_BLOCK]),
        (
            "llama",
            True,
            "mixed-precision",
            [
                W4A16 | {"targets": ["re:.*(gate|up)_proj"]},
                {"weights": GROUPS | {"num_bits": 8}, "targets": ["re:.*down_proj"]},
                W8A8 | {"targets": ["re:.*o_proj"]},
                FP8_DYNAMIC | {"targets": ["re:.*[qkv]_proj"]},
            ],
        ),
    ],
)
def test_compressed_tensors(tiny, aligned, tmp_path, family, is_aligned, layout, schemes):
    truth = writers.save_compressed((aligned if is_aligned else tiny)(family), tmp_path, *schemes)
    assert config_of(tmp_path)["format"] == layout
    assert_gives(tmp_path, logprobs_of(truth))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"weight_block_size": None}),
        ("llama", {"weight_block_size": (16, 32), "scale_fmt": "ue8m0"}),
        ("deepseek3", {"weight_block_size": (16, 32)}),
    ],
)
def test_fp8_as_transformers_writes_it(aligned, tmp_path, family, options):
    assert_gives(tmp_path, logprobs_of(writers.save_fp8(aligned(family), tmp_path, **options)))


def test_fp8_blocks_are_128_a_side_unless_the_config_says(aligned, tmp_path):
    scheme = {"weights": FLOATS | {"strategy": "block", "block_structure": [128, 128]}}
    truth = writers.save_compressed(aligned("llama"), tmp_path, scheme | {"targets": ["re:.*down"]})
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    name = "model.layers.0.mlp.down_proj.weight"
    expected = load_file(truth / "model.safetensors")[name]
    torch.testing.assert_close(source_of(tmp_path).read(name, (96, 192)), expected)


@pytest.mark.parametrize("scheme", [FP8_STATIC, FP8_DYNAMIC, FP8_BLOCK])
def test_fp8_with_a_weight_scale(tiny, tmp_path, scheme):
    """Files of that kind have the tensors of compressed-tensors, under another config."""
    truth = writers.save_compressed(tiny(), tmp_path, scheme)
    block = scheme["weights"].get("block_structure")
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_gives(tmp_path, logprobs_of(truth))


@pytest.mark.parametrize(
    ("scheme", "rounds"), [(FP8_DYNAMIC, True), ({"weights": FLOATS | CHANNELS}, False)]
)
def test_fp8_that_is_made_for_16_bit_activations_keeps_them(aligned, tmp_path, scheme, rounds):
    writers.save_compressed(aligned("llama"), tmp_path, scheme)
    module = "model.layers.0.mlp.down_proj"
    weight = source_of(tmp_path).read_quantized(module, (96, 192), range(96), range(192))
    assert weight.rounds_to_fp8 == rounds


def test_a_quantized_head_and_image_encoder(tiny, tmp_path):
    truth = writers.save_compressed(tiny("idefics3"), tmp_path, W8A8, ignore=())
    assert any(
        "vision" in name and "scale" in name for name in source_of(tmp_path)._checkpoint.entries
    )
    results = []
    for folder in (tmp_path, truth):
        with started(folder, **EXACT) as llm:
            results.append(llm.chat(asking(picture(40, 40)), GREEDY, use_tqdm=False))
    assert_alike(*results)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("autogptq-act-order", "tp2"), ("awq-moe", "tp2"), ("modelopt-mixed", "tp2")],
)
def test_ranks_read_their_own_parts(tmp_path, name, layout):
    prompt, expected = copy_published(name, tmp_path)
    assert_gives(tmp_path, expected, prompt, layout)


@pytest.mark.parametrize("name", [*COMMITTED[:1], *COMMITTED[4:8], "asymmetric", "blocks"])
def test_a_part_may_begin_within_a_word_or_a_group(aligned, tmp_path, name):
    shape = 64, 128
    if name in COMMITTED:
        copy_published(name, tmp_path)
    else:
        scheme, shape = W4A16_ASYM if name == "asymmetric" else FP8_BLOCK, (96, 192)
        writers.save_compressed(aligned("llama"), tmp_path, scheme)
    source, module = source_of(tmp_path), "model.layers.0.mlp.down_proj"
    part = source.read_quantized(module, shape, range(13, 59), range(27, 101))
    assert f"{module}.weight" in source
    assert torch.equal(part.widened(), source.read(f"{module}.weight", shape)[13:59, 27:101])


@pytest.mark.parametrize("vocab_size", [301, 320])
def test_a_quantized_draft_model_drafts_as_its_widened_weights_do(aligned, tmp_path, vocab_size):
    truth = writers.save_compressed(aligned("llama"), tmp_path, W4A16, ignore=())
    tensors = load_file(truth / "model.safetensors")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, vocab_size - 301))
    save_file(tensors, truth / "model.safetensors")
    edit_config(truth, vocab_size=vocab_size)
    drafts = {"model": str(tmp_path), "adaptive": False, "num_speculative_tokens": 3}
    with started(truth, backend="reference", speculative_config=drafts) as llm:
        llm.generate([PROMPT], GREEDY, use_tqdm=False)
        stats = llm._engine.scheduler.stats
        assert sum(stats.accepted_tokens) == stats.draft_tokens > 8


def transforms(*locations):
    places = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"config_groups": {"R1": {"type": "hadamard", "apply": places}}}


def compressed(layout="pack-quantized", weights=GROUPS, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups} | more


AWQ, GPTQ = {"quant_method": "awq"}, {"quant_method": "gptq", "bits": 4}
MODELOPT, FP4 = {"quant_method": "modelopt"}, GROUPS | {"type": "float"}
MIXED = MODELOPT | {"quant_algo": "MIXED_PRECISION"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "in bitsandbytes are not supported. Use one in awq,"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "the quant_algo W4A8_AWQ"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
        (MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "NVFP4_AWQ"}}}, "NVFP4_AWQ"),
        (MIXED, "no quantized weights"),
        ({"load_in_8bit": True}, "names no quant_method"),
        ("awq", "names no quant_method"),
        (AWQ | {"version": "GEMV"}, "the GEMV layout are not supported. Use one in the gemm"),
        (AWQ | {"checkpoint_format": "marlin"}, "the marlin layout"),
        (AWQ | {"backend": "llm-awq"}, "the llm-awq layout"),
        (AWQ | {"rotation": "hadamard"}, "a rotation"),
        (AWQ | {"bits": 8}, "8 bits"),
        (AWQ | {"zero_point": False}, "no zero points"),
        (AWQ | {"group_size": "all"}, r"Expected `int`.*group_size"),
        (GPTQ | {"bits": 3}, "3 bits are not supported. Use one with 4 or 8"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 2}}}, "2 bits"),
        (GPTQ | {"is_marlin_format": True}, "the marlin layout"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "the bitblas layout"),
        (GPTQ | {"pack_dtype": "int16"}, "words of int16"),
        (GPTQ | {"rotation": "hadamard"}, "a rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "an adapter"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2 weights"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4 experts"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "GPTQModel's"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "fp8", "store_dtype": "mxfp4"}, "mxfp4 experts"),
        (compressed("mxfp6-pack-quantized"), "the mxfp6-pack-quantized layout"),
        (compressed(ignore=["re:("]), "which is not a regular expression"),
        (compressed("marlin-24"), "the marlin-24 layout"),
        (compressed("dense"), "not compressed"),
        (compressed("mixed-precision", FP4 | {"group_size": 64}), "FP4 in groups of 64"),
        (compressed(weights=FP4 | {"actorder": "group"}), "act-order for FP4"),
        (compressed(weights=FP4 | {"num_bits": 6}), "float weights of 6 bits"),
        (compressed(weights=GROUPS | {"num_bits": 3}), "int weights of 3 bits"),
        (compressed(weights=GROUPS | {"strategy": "tensor_group"}), "the tensor_group strategy"),
        (compressed(weights=FLOATS | {"symmetric": False}), "zero points for FP8"),
        (compressed(weights=GROUPS | {"dynamic": True}), "dynamic scales for weights"),
        (compressed(weights=GROUPS | {"sub_block_structure": [1, 16]}), "sub_block_structure"),
        (compressed(weights=None), "no quantized weights"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(moe_sparsity_config={"method": "prune"}), "pruned experts"),
        (compressed(transform_config=transforms("weight_input", "input")), r"\(at input\)"),
        (compressed(transform_config=transforms("q_attn")), "transforms of activations"),
    ],
)
def test_a_variant_is_refused_by_name_from_its_config_alone(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(SetupError, match=message):
        ModelLoader(ModelFiles(str(tmp_path)), EngineSettings())


def test_rotations_that_are_folded_into_the_weights_need_nothing(tmp_path):
    prompt, expected = copy_published("llmcompressor-act-order", tmp_path)
    folded = {"transform_config": transforms("weight_output", "weight_input")}
    edit_config(tmp_path, quantization_config=config_of(tmp_path) | folded)
    assert_gives(tmp_path, expected, prompt)


def test_older_places_of_the_config_are_read(tmp_path):
    prompt, expected = copy_published("llmcompressor-act-order", tmp_path)
    config = config_of(tmp_path)
    edit_config(tmp_path, quantization_config=None, compression_config=config)
    assert_gives(tmp_path, expected, prompt)
    nested = {"text_config": {"quantization_config": config}}
    assert Quantization.of(nested, None, False).name == "compressed-tensors"


def load(folder):
    backend = create_backend(settings := EngineSettings(backend="reference"), torch.float32)
    return ModelLoader(ModelFiles(str(folder)), settings).load(backend, lambda need: None)


def damage(folder, tensor, change):
    tensors, name = load_file(path := folder / "model.safetensors"), f"model.layers.0.{tensor}"
    if (changed := change(tensors.pop(name).clone())) is not None:
        tensors[name] = changed.contiguous()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("awq", "qweight", lambda t: t.T, r"qweight' is torch.int32 \[16, 64\].*\[64, 16\]"),
        ("awq", "qweight", lambda t: t.float(), "qweight' is torch.float32.*torch.int32"),
        ("awq", "qzeros", lambda t: None, "no tensor.*up_proj.qzeros"),
        ("awq", "scales", lambda t: t[:1], r"scales' is torch.float16 \[1, 128\].*\[2, 128\]"),
        ("awq", "scales", lambda t: t / 0, "scales' has values that are not finite"),
        ("autogptq-act-order", "g_idx", lambda t: t + 1, "groups from 1 to 2, and there are 2"),
        ("autogptq-act-order", "g_idx", lambda t: t - 1, "groups from -1 to 0"),
        ("autogptq-act-order", "g_idx", lambda t: None, "no tensor.*g_idx"),
        ("autogptq-act-order", "g_idx", lambda t: t.flip(0), "must be quantized alike"),
        ("llmcompressor-act-order", "weight_g_idx", lambda t: t[1:], r"g_idx' is.*\[63\]"),
        ("llmcompressor-act-order", "weight_scale", lambda t: None, "no tensor.*weight_scale"),
        (W4A16_ASYM, "weight_zero_point", lambda t: None, "no tensor.*weight_zero_point"),
        (W8A8, "weight", lambda t: t.half(), "weight' is torch.float16.*torch.int8"),
        (W8A8, "weight_scale", lambda t: None, "weight' is torch.int8.*unquantized"),
        (FP8_STATIC, "weight", lambda t: t.fill_(torch.nan), "values that are not numbers"),
    ],
)
def test_a_damaged_tensor_is_named(aligned, tmp_path, name, tensor, change, message):
    if isinstance(name, str):
        copy_published(name, tmp_path)
    else:
        writers.save_compressed(aligned("llama"), tmp_path, name)
    damage(tmp_path, f"mlp.up_proj.{tensor}", change)
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


def test_experts_with_act_order_are_refused(aligned, tmp_path):
    writers.save_compressed(aligned("mixtral"), tmp_path, W4A16)
    tensors, generator = load_file(tmp_path / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("weight_scale")]:
        inputs, is_expert = 32 * tensors[name].shape[1], "experts" in name
        order = torch.randperm(inputs, generator=generator) if is_expert else torch.arange(inputs)
        tensors[name.replace("scale", "g_idx")] = (order // 32).int()
    save_file({name: t.clone() for name, t in tensors.items()}, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=compressed(weights=GROUPS | {"actorder": "group"}))
    with pytest.raises(SetupError, match="Experts cannot be quantized with act-order"):
        load(tmp_path)


def test_a_file_is_opened_anew_by_the_bytes_read_and_not_for_each_tensor(tmp_path, monkeypatch):
    copy_published("awq-moe", tmp_path)
    opened, safe_open = [], checkpoint.safe_open
    monkeypatch.setattr(
        checkpoint, "safe_open", lambda *a, **k: opened.append(1) or safe_open(*a, **k)
    )
    digest = load(tmp_path).digest
    assert len(opened) == 2  # for its header, and for its tensors
    monkeypatch.setattr(checkpoint, "_MOST_RESIDENT", 20_000)
    assert load(tmp_path).digest == digest
    assert 4 < len(opened) < 10


def test_the_digest_covers_every_tensor_and_the_version_of_zeros(tmp_path):
    copy_published("gptqmodel-v2-act-order", tmp_path)
    digests = [load(tmp_path).digest]
    assert load(tmp_path).digest == digests[0]
    for tensor in ("qweight", "qzeros", "scales", "g_idx"):
        damage(tmp_path, f"mlp.down_proj.{tensor}", lambda t: t.flip(0))
        digests.append(load(tmp_path).digest)
    edit_config(tmp_path, quantization_config=config_of(tmp_path) | {"checkpoint_format": "gptq"})
    assert len({*digests, load(tmp_path).digest}) == 6
