"""LoRA adapters offline, against peft."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llm_engine import LLM, InvalidRequest, LoRARequest, SamplingParams
from llm_engine.scheduling.plugins.lora import LoRASlotManager
from llm_proto.hub.adapter_files import AdapterFiles
from tests.engine.test_same_tokens import bits
from tests.families.checkpoints import save_adapter
from tests.models import random_prompts

GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
PROMPT = random_prompts([40])[0]


def run(llm, loras, params=GREEDY):
    return llm.generate([PROMPT] * len(loras), params, lora_request=loras, use_tqdm=False)


@pytest.fixture
def loras(tiny, tmp_path):
    folders = [save_adapter(tiny(), tmp_path / str(i), i, rank=2 + 3 * i) for i in range(5)]
    return [LoRARequest(folder.name, 1, folder) for folder in folders]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "backend", "options"),
    [
        ("llama", "cpu", {"target_modules": "all-linear"}),
        ("llama", "reference", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3", "cpu", {"rank_pattern": {"v_proj": 20}, "alpha_pattern": {"q_proj": 3}}),
        ("phi3", "cpu", {"target_modules": "all-linear"}),
        ("gpt2", "cpu", {"target_modules": "all-linear"}),
        ("gemma3", "cpu", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}),
        ("mixtral", "cpu", {"target_modules": ["q_proj", "o_proj"]}),
        ("qwen3", "cpu", {"target_modules": ".*mlp.*proj", "exclude_modules": ["up_proj"]}),
        ("qwen3", "cpu", {"bias": "all", "lora_dropout": 0.5}),
    ],
)
def test_against_peft(tiny, tmp_path, family, backend, options):
    torch.manual_seed(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny(family))
    config = peft.LoraConfig(r=6, lora_alpha=9, init_lora_weights=False, **options)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path)
    llm = LLM(tiny(family), backend=backend, dtype="float32", enable_lora=True, max_lora_rank=20)
    adapted, plain = (r.outputs[0] for r in run(llm, [LoRARequest("a", 1, tmp_path), None]))
    with torch.no_grad():
        scores = model(torch.tensor([PROMPT + adapted.token_ids])).logits[0, 39:-1].log_softmax(-1)
    assert adapted.token_ids == scores.argmax(-1).tolist()
    assert adapted.cumulative_logprob == pytest.approx(float(scores.amax(-1).sum()), abs=1e-3)
    without = [next(iter(entry.values())).logprob for entry in plain.logprobs]
    assert scores.amax(-1).tolist() != pytest.approx(without, abs=0.02)


def test_adapters_share_a_batch_and_keep_their_bits(tiny, loras):
    llm = LLM(tiny(), enable_lora=True, speculative_config="none")
    together = bits(run(llm, [*loras, None]))
    assert llm._engine.scheduler.stats.steps == 16
    assert len({tuple(ids) for ids, *_ in together}) == 6
    assert together[-1:] == bits(run(LLM(tiny()), [None]))
    llm = LLM(tiny(), enable_lora=True, max_loras=1, max_lora_rank=64, max_num_batched_tokens=7)
    assert [bits(run(llm, [lora]))[0] for lora in loras] == together[:-1]


def test_the_scheduler_keeps_to_the_slots_and_drops_the_least_recently_used(tiny, loras):
    expected = bits(run(LLM(tiny(), enable_lora=True), loras * 3))
    llm = LLM(tiny(), enable_lora=True, max_loras=2, num_gpu_blocks_override=7)
    (places,) = (r for r in llm._engine.scheduler.plugins if isinstance(r, LoRASlotManager))
    assert bits(run(llm, loras * 3)) == expected
    assert llm._engine.scheduler.stats.preemptions > 0
    loads = []
    for index in (0, 1, 0, 2, 0, 1):
        before = places.loads
        run(llm, [loras[index]])
        loads.append(places.loads - before)
    assert loads[2:] == [0, 1, 0, 1]


def test_those_that_wait_for_a_slot_leave_the_base_model_its_turn(tiny, loras):
    llm = LLM(tiny(), enable_lora=True, max_loras=1, max_num_seqs=3, speculative_config="none")
    longer = SamplingParams(max_tokens=32, ignore_eos=True)
    run(llm, [loras[0], loras[1], loras[1], None], [GREEDY] * 3 + [longer])
    assert llm._engine.scheduler.stats.steps < 16 + 32


def test_the_prefix_cache_goes_by_content_and_not_by_name(tiny, loras, tmp_path):
    llm, (first, second, *_) = LLM(tiny(), enable_lora=True), loras
    twin = LoRARequest("twin", 9, shutil.copytree(first.lora_path, tmp_path / "twin"))
    namesake = LoRARequest(first.lora_name, 1, second.lora_path)
    cached = [run(llm, [lora])[0].num_cached_tokens for lora in (None, first, namesake, twin)]
    assert cached == [0, 0, 0, 32]


def test_an_adapter_that_cannot_be_used_harms_nothing(tiny, loras, tmp_path):
    llm = LLM(tiny(), enable_lora=True)
    expected = bits(run(llm, loras[:1]))
    (loras[1].lora_path / "adapter_model.safetensors").write_bytes(b"cut")
    (loras[2].lora_path / "adapter_config.json").write_text(json.dumps({"use_dora": True}))
    (loras[3].lora_path / "adapter_model.safetensors").rename(
        loras[3].lora_path / "adapter_model.bin"
    )
    for folder, message in [
        (save_adapter(tiny("qwen3"), tmp_path / "a", 0), "it is for another model: .* takes 72"),
        (save_adapter(tiny("deep"), tmp_path / "b", 0), "this model has no model.layers.2"),
        (save_adapter(tiny(), tmp_path / "c", 0, 17), "rank is 17, and --max-lora-rank is 16"),
        (loras[1].lora_path, "header"),
        (loras[2].lora_path, "use_dora is not supported"),
        (loras[3].lora_path, "safetensors"),
        (tiny(), "not a PEFT adapter"),
    ]:
        with pytest.raises(InvalidRequest, match=f"Cannot use the adapter .*{message}"):
            run(llm, [loras[0], LoRARequest("bad", 2, folder)])
    assert bits(run(llm, loras[:1])) == expected
    with pytest.raises(InvalidRequest, match="without --enable-lora"):
        run(LLM(tiny()), loras[:1])


def configured(folder, **config):
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def test_every_variant_of_peft_and_any_unknown_key_is_refused_by_name(loras):
    fields = dataclasses.fields(peft.LoraConfig)
    variants = {field.name for field in fields if field.metadata.get("is_lora_variant")}
    assert {"use_dora", "kasa_config"} <= variants
    others = {"lora_bias", "layer_replication", "trainable_token_indices", "use_next_year"}
    for key in variants | others:
        with pytest.raises(InvalidRequest, match=f"{key} is not supported"):
            AdapterFiles(configured(loras[0].lora_path, **{key: [1]}))
        AdapterFiles(configured(loras[0].lora_path, **{key: None}))


@pytest.mark.parametrize("start", ["gaussian", "orthogonal", "mica", "nora", "pissa", "OLoRA"])
def test_an_initialization_is_refused_if_it_changes_the_base_model(loras, start):
    base = torch.nn.Sequential(torch.nn.Linear(8, 8))
    weight = base[0].weight
    before = weight.detach().clone()
    peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=start))
    folder = configured(loras[0].lora_path, init_lora_weights=start)
    if torch.equal(weight, before):
        AdapterFiles(folder)
    else:
        with pytest.raises(InvalidRequest, match=f"{start}', changes the base model"):
            AdapterFiles(folder)


def test_the_config_and_the_tensors_must_be_plain_lora(tiny, loras):
    llm, folder = LLM(tiny(), enable_lora=True), loras[0].lora_path
    for config, message in [
        ({"init_lora_weights": "astra"}, "changes the base model"),
        ({"init_lora_weights": "lora_ga"}, "changes the base model"),
        ({"target_modules": ["q_proj"]}, "down_proj, which its config does not target"),
        ({"exclude_modules": ".*v_proj"}, "v_proj, which its config does not target"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            run(llm, [LoRARequest(str(config), 1, configured(folder, **config))])
    tensors, stem = load_file(folder / "adapter_model.safetensors"), "base_model.model."
    for name, message in [
        ("model.layers.0.mlp.up_proj.base_layer.bias", "base_layer.bias' is not LoRA's"),
        ("model.embed_tokens.lora_embedding_A", "lora_embedding_A' is not LoRA's"),
        ("lm_head.lora_A.weight", "has no lm_head"),
        ("mtp.layers.0.mlp.up_proj.lora_A.weight", "under both 'model.' and 'mtp.'"),
    ]:
        save_file(tensors | {stem + name: torch.ones(2, 72)}, folder / "adapter_model.safetensors")
        with pytest.raises(InvalidRequest, match=message):
            run(llm, [LoRARequest(name, 1, configured(folder))])
