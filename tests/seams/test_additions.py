"""New layers, media and tasks need no change to the scheduler, the runner or the protocol."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llm_engine import LLM, InvalidRequest, SamplingParams
from llm_proto import wire
from llm_proto.media import Media
from llm_proto.request import Request
from llm_proto.tasks import TASKS, TaskInfo
from tests.engine.test_same_tokens import PARAMS, PROMPTS, bits, run
from tests.engine.test_transfers import Manual
from tests.families.test_decoders import saved
from tests.models import LLAMA, random_prompts
from tests.parallel.ranks import assert_alike, started
from tests.seams import additions

HEADS = LLAMA["num_attention_heads"]
# The KV heads of each layer, and the window of some.
LAYERS = {
    "UnevenKV": ([6, 3, 2, 3, 2, 2], [None, 37, None, 37, None, None]),
    "Hybrid": ([6] * 6, [1, None, 1, 1, None, None]),
}


def as_architecture(folder, name, **keys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys | {"architectures": [name]}))
    return folder


@pytest.fixture(scope="module", params=LAYERS)
def twins(request, tmp_path_factory):
    """Such a model, and a Ministral that computes the same with repeated KV heads and windows."""
    (kv_heads, windows), root = LAYERS[request.param], tmp_path_factory.mktemp("twins")
    config = transformers.MinistralConfig(
        **LLAMA | {"num_hidden_layers": len(windows), "num_key_value_heads": HEADS},
        sliding_window=max(filter(None, windows)),
        layer_types=["sliding_attention" if w else "full_attention" for w in windows],
    )
    plain = saved(config, root / "plain")
    tensors, own = load_file(plain / "model.safetensors"), {}
    for name, tensor in tensors.items():
        layer = int(name.split(".")[2]) if ".layers." in name else None
        if name.endswith(("k_proj.weight", "v_proj.weight")):
            heads = tensor.unflatten(0, (HEADS, -1))[: kv_heads[layer]]
            tensors[name] = heads.repeat_interleave(HEADS // len(heads), 0).flatten(0, 1)
            tensor = heads.flatten(0, 1).clone()
        if not (name.endswith(("q_proj.weight", "k_proj.weight")) and windows[layer] == 1):
            own[name] = tensor
    save_file(tensors, plain / "model.safetensors")
    ours = shutil.copytree(plain, root / "ours")
    save_file(own, ours / "model.safetensors")
    return as_architecture(ours, request.param, kv_heads=kv_heads, windows=windows), plain


def test_new_layers_compute_what_their_twins_do_and_take_only_their_own_memory(twins):
    ours, plain = (LLM(folder, dtype="float32") for folder in twins)
    assert_alike(run(ours), run(plain))
    heads, windows = LAYERS[type(ours._engine.executor.model).__name__]
    kept = sum(count for count, window in zip(heads, windows, strict=True) if window != 1)
    engine = ours._engine
    assert engine.executor.block_bytes * engine.scheduler.kv_cache.groups == kept * 2 * 16 * 16 * 4


def test_new_layers_keep_the_promise(twins, tiny):
    llm = LLM(folder := twins[0], speculative_config="none", enforce_eager=True)
    alone = bits(run(llm, prompt, p)[0] for prompt, p in zip(PROMPTS, PARAMS, strict=True))
    cached = run(llm)
    assert (bits(cached), cached[0].num_cached_tokens) == (alone, 240)
    drafts = {"method": "draft_model", "model": str(tiny()), "adaptive": False}
    blocks = 18 * llm._engine.scheduler.kv_cache.groups
    llm = LLM(
        folder, speculative_config=drafts, max_num_batched_tokens=23, num_gpu_blocks_override=blocks
    )
    many = [*PROMPTS, *random_prompts([15] * 12, seed=1)], PARAMS * 4
    assert bits(run(llm, *many))[:4] == alone
    assert llm._engine.scheduler.stats.preemptions > 0
    assert llm._engine.scheduler.stats.draft_tokens > 0


def test_their_blocks_pass_through_a_store(twins):
    saver, loader = Manual(twins[0], store := {}), Manual(twins[0], store)
    for each in (saver, loader):
        each.add(0, np.int32(PROMPTS[0]))
        each.run()
    assert loader.outputs == saver.outputs
    assert loader.transfers.loaded == 240


def test_they_can_be_divided_among_ranks(twins):
    layout = "pp2" if "UnevenKV" in (twins[0] / "config.json").read_text() else "tp2"
    with started(twins[0], layout) as llm:
        assert_alike(run(llm), run(LLM(twins[1], dtype="float32")))


def steps_of(engine, *requests):
    for request in wire.decode_submit(wire.encode_submit(requests)):
        engine.check(request)
        engine.add(request)
    while engine.busy:
        yield from filter(None, [engine.step()])


def test_a_new_modality_is_sent_encoded_once_and_cached_by_its_content(edited):
    folder = edited(architectures=["Listener"])
    engine = LLM(folder, dtype="float32", max_num_batched_tokens=7)._engine
    table = transformers.AutoModel.from_pretrained(folder).embed_tokens.weight.detach().numpy()
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)

    def tokens(prompt, *media):
        steps = steps_of(engine, Request(1, prompt, params, media=media))
        return [token.id for step in steps for token in step]

    for prompt in np.int32(random_prompts([40, 40])):
        prompt[:3] = prompt[33:] = 1
        blanked = np.where((np.arange(40) >= 3) & (np.arange(40) < 33), 0, prompt)
        assert tokens(blanked, Media.of("audio", table[prompt[3:33]], 3, 30)) == tokens(prompt)
    assert engine.executor.model.frames.calls == 2
    with pytest.raises(InvalidRequest, match="a frame for each token"):
        tokens(prompt, Media.of("audio", table[:2], 3, 30))
    with pytest.raises(InvalidRequest, match="takes no image input"):
        tokens(prompt, Media.of("image", np.zeros((2, 2, 3), np.uint8), 3, 1))


def test_a_new_task_is_a_name_and_a_module(edited, monkeypatch):
    monkeypatch.setitem(TASKS, "classify", TaskInfo(generates=False, does="only classifies"))
    monkeypatch.setitem(sys.modules, "llm_engine.tasks.classify", additions)
    folder = edited(architectures=["Classifier"])
    engine = LLM(folder, dtype="float32", max_num_batched_tokens=16)._engine
    requests = [Request(i, np.int32(prompt), SamplingParams()) for i, prompt in enumerate(PROMPTS)]

    def results(*requests):
        steps = steps_of(engine, *requests)
        return {t.request_id: t.step.embeddings[t.row].tolist() for step in steps for t in step}

    together, model = results(*requests), transformers.LlamaForCausalLM.from_pretrained(folder)
    for request in requests:
        expected = model(torch.tensor(request.prompt)[None]).logits[0, -1].tolist()
        assert together[request.id] == pytest.approx(expected, abs=1e-3)
        assert results(request) == {request.id: together[request.id]}
