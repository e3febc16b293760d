"""A GGUF file is served as the checkpoint that it was made from, and its types stay packed."""

import functools

import gguf
import numpy as np
import pytest
import torch
import transformers

from llm_engine import LLM, LoRARequest, SamplingParams, SetupError
from llm_engine.backends.quantized import Quantized
from llm_engine.backends.registry import create_backend
from llm_engine.models.gguf.blocks import decode
from llm_engine.models.gguf.checkpoint import open_checkpoint
from llm_engine.models.loading import ModelLoader
from llm_proto.hub.gguf.header import PACKED_TYPES
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.families.checkpoints import save_adapter
from tests.gguf_files.scores import PROMPT, SMALL, prompt_scores, scores_of
from tests.gguf_files.writer import Conversion, Type, random_blocks
from tests.models import FAMILIES, randomize, save_tokenizer

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
# Rows of whole super-blocks.
_WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
_DELTA = {"linear_num_value_heads": 4, "linear_value_head_dim": 64, "linear_key_head_dim": 32}
# As in a Q4_K_M file, one product has rows of two types.
_MIXTURE = {
    "attn_v|token_embd|ffn_down": Type.Q6_K,
    "attn_output": Type.Q5_K,
    "ssm_alpha|ssm_beta|^output": Type.Q8_0,
    r"attn_(q|k|qkv|gate)\.|ffn_(gate|up)(_exps)?\.|ssm_out": Type.Q4_K,
}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A family's checkpoint, a packed file of its shape, and that file's values in float32."""

    @functools.cache
    def files_of(family="llama", **types):
        folder, config = tmp_path_factory.mktemp(family), FAMILIES[family]()
        config.update(_WIDE | _DELTA if family == "qwen3.5" else _WIDE)
        randomize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
        save_tokenizer(folder)
        model = Conversion(folder).pack(types or _MIXTURE)
        return folder, model.write(folder / "Q.gguf"), model.unpack().write(folder / "F32.gguf")

    return files_of


def tokens_of(llm):
    (output,) = llm.generate([{"prompt_token_ids": PROMPT}], GREEDY, use_tqdm=False)
    return output.outputs[0].token_ids


@pytest.mark.parametrize("name", PACKED_TYPES)
def test_blocks_have_the_values_that_the_gguf_package_gives(name):
    data = random_blocks(kind := Type[name], (5, 768))
    blocks = torch.from_numpy(data).view(5, -1, gguf.GGML_QUANT_SIZES[kind][1])
    assert np.array_equal(decode(name, blocks).widened(), gguf.dequantize(data, kind))


@pytest.mark.parametrize(
    "family",
    ["llama", "llama3", "mixtral", "qwen2", "gpt2", "granite-moe", "deepseek2", "qwen3.5", "mamba"],
)
def test_a_file_gives_the_scores_of_its_original(tiny, tmp_path, family):
    path = Conversion(tiny(family)).write(tmp_path / "model.gguf")
    torch.testing.assert_close(prompt_scores(path), prompt_scores(tiny(family)), atol=2e-4, rtol=0)


def test_gemma_gets_its_norms_and_caps_back(edited, tmp_path):
    folder = edited(family="gemma2", query_pre_attn_scalar=16)
    path = Conversion(folder).write(tmp_path / "model.gguf")
    torch.testing.assert_close(prompt_scores(path), prompt_scores(folder), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16])
def test_a_file_of_halves_gives_the_bits_of_its_original(tiny, tmp_path, kind):
    model, dtype = Conversion(tiny()), "float16" if kind is Type.F16 else "bfloat16"
    for name, tensor in model.tensors.items():
        if tensor.ndim > 1:
            model.tensors[name], model.types[name] = gguf.quantize(tensor, kind), kind
    ours = prompt_scores(model.write(tmp_path / "model.gguf"), backend="cpu", dtype="auto")
    assert torch.equal(ours, prompt_scores(tiny(), backend="cpu", dtype=dtype))


@pytest.mark.parametrize(
    ("family", "types"),
    [
        ("llama", {}),
        ("granite-moe", {}),
        ("qwen3.5", {}),
        ("mixtral", {"_exps": Type.MXFP4, "attn_q": Type.Q5_1, "attn_[kv]": Type.Q4_0}),
        ("qwen3", {"attn_q": Type.Q8_0, "ffn_down": Type.Q4_1, "ffn_(gate|up)": Type.Q5_0}),
    ],
    ids=["llama", "stacks", "reordered", "numbered", "partly-plain"],
)
def test_packed_weights_are_their_values(packed, family, types):
    _, path, plain = packed(family, **types)
    expected = prompt_scores(plain)
    torch.testing.assert_close(prompt_scores(path), expected, atol=1e-3, rtol=0)
    assert (prompt_scores(path, backend="cpu", dtype="auto") - expected).abs().mean() < 0.05


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_any_part_of_a_matrix_is_read_packed(packed, family):
    """So are a rank's columns, which may begin within a block, and those in another order."""
    ours, plain = (open_checkpoint(ModelFiles(str(path))) for path in packed(family)[1:])
    names = [name for name, entry in ours.entries.items() if entry.dtype != "F32"]
    assert len(names) > 15
    for name in names:
        shape = ours.shape(name)
        part = ours.read_quantized(name[:-7], shape, range(1, shape[0] - 1), range(80, 224))
        assert isinstance(part, Quantized)
        assert torch.equal(part.widened(), plain.read(name, shape)[1:-1, 80:224]), name


def test_memory_is_planned_and_taken_at_the_files_size(packed):
    path = packed()[1]
    loader, planned = ModelLoader(ModelFiles(str(path)), EngineSettings()), []
    loaded = loader.load(
        create_backend(EngineSettings(backend="cpu"), torch.float16), planned.append
    )
    assert 0.9 < planned[0].size / path.stat().st_size < 1.1
    assert loaded.weight_bytes < 1.2 * path.stat().st_size


def test_an_adapter_of_the_original_fits(tiny, tmp_path):
    """A file has the rows of its queries and keys in another order than an adapter has."""
    request = LoRARequest("own", 1, str(save_adapter(tiny(), tmp_path / "adapter", seed=1)))
    models = tiny(), Conversion(tiny()).write(tmp_path / "model.gguf")
    original, ours = (LLM(model, enable_lora=True, **SMALL) for model in models)
    assert torch.equal(*(scores_of(llm, lora_request=request) for llm in (ours, original)))
    assert not torch.equal(scores_of(ours, lora_request=request), scores_of(ours))


def test_an_adapter_works_on_packed_weights(packed, tmp_path):
    folder, *paths = packed()
    request = LoRARequest("own", 1, str(save_adapter(folder, tmp_path / "adapter", seed=1, rank=1)))
    ours, plain = (LLM(path, enable_lora=True, **SMALL) for path in paths)
    expected = scores_of(plain, lora_request=request)
    errors = [(scores_of(ours, lora_request=r) - expected).abs().mean() for r in (request, None)]
    assert errors[0] < errors[1] / 5


def test_a_file_drafts_for_another(packed):
    _, path, plain = packed()
    drafts = {"model": str(path), "num_speculative_tokens": 3, "adaptive": False}
    llm = LLM(plain, speculative_config=drafts, **SMALL)
    assert tokens_of(llm) == tokens_of(LLM(plain, speculative_config={"method": "none"}, **SMALL))
    assert sum(llm._engine.scheduler.stats.accepted_tokens) > 5


def test_ranks_divide_a_file(packed):
    path, settings = packed()[1], {"backend": "cpu", "dtype": "auto"}
    divided = prompt_scores(path, tensor_parallel_size=2, **settings)
    assert (divided - prompt_scores(path, **settings)).abs().mean() < 0.05


def test_a_file_of_floats_can_be_rounded_and_a_packed_one_cannot(packed):
    _, path, plain = packed()
    assert tokens_of(LLM(plain, quantization="int8", **SMALL))
    assert tokens_of(LLM(path, quantization="gguf", load_format="dummy", **SMALL))
    with pytest.raises(SetupError, match="already quantized"):
        LLM(path, quantization="int8")
    with pytest.raises(SetupError, match="transformers does not work with a GGUF file"):
        LLM(plain, model_impl="transformers")


def test_a_file_that_names_a_pooling_embeds(tiny, tmp_path):
    model = Conversion(tiny("qwen3"))
    model.keys["qwen3.pooling_type"] = int(gguf.PoolingType.LAST)
    pair = LLM(model.write(tmp_path / "model.gguf")), LLM(tiny("qwen3"), runner="pooling")
    ours, theirs = (llm.embed("Hello", use_tqdm=False)[0].outputs.embedding for llm in pair)
    assert ours == pytest.approx(theirs, abs=1e-5)
