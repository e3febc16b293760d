"""New layers, media and tasks need no change to the scheduler, the runner or the protocol."""

import copy
import json
import shutil
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from llm_engine import LLM, InvalidRequest, SamplingParams, SetupError
from llm_engine.bench import cli, workload
from llm_engine.bench.limits import DeviceLimits
from llm_engine.bench.quality import WindowScorer
from llm_engine.execution.kv_layout import KVLayout
from llm_engine.execution.mrope import MRopeInput
from llm_engine.layers.sharding import Shard
from llm_engine.models.loading import ModelLoader
from llm_engine.scheduling.output import NewRequestData, SchedulerOutput
from llm_proto import wire
from llm_proto.hub.model_files import ModelFiles
from llm_proto.media import Media
from llm_proto.request import Request
from llm_proto.settings import EngineSettings
from llm_proto.tasks import TASKS, TaskInfo
from tests.cuda.test_engine import load
from tests.devices import CUDA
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


def architecture_of(folder):
    return json.loads((folder / "config.json").read_text())["architectures"][0]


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
    heads, windows = LAYERS[architecture_of(twins[0])]
    kept = sum(count for count, window in zip(heads, windows, strict=True) if window != 1)
    engine = ours._engine
    assert engine.executor.block_bytes * engine.scheduler.kv_cache.groups == kept * 2 * 16 * 16 * 4


@pytest.mark.parametrize("twins", ["UnevenKV"], indirect=True)
@pytest.mark.parametrize("backend", ["reference", *filter(None, [CUDA])])
def test_caches_that_share_pages_work_on_the_other_backends(twins, backend):
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=1)
    prompts = random_prompts([18])  # two blocks
    start = load if backend == CUDA else partial(LLM, backend=backend, device="cpu")
    ours, plain = start(twins[0], dtype="float32"), LLM(twins[1], dtype="float32")
    assert_alike(ours.generate(prompts, params), plain.generate(prompts, params))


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
    layout = "pp2" if architecture_of(twins[0]) == "UnevenKV" else "tp2"
    with started(twins[0], layout) as llm:
        assert_alike(run(llm), run(LLM(twins[1], dtype="float32")))


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs `engine-bench` in this process, and gives its JSON."""
    monkeypatch.setattr(cli, "configure_logs", lambda: None)
    monkeypatch.setattr(workload, "measure_limits", lambda *_: DeviceLimits(1e9, 1e9))

    def run(*words):
        output = tmp_path / "results.json"
        monkeypatch.setattr(sys, "argv", ["", *map(str, words), f"--output-json={output}"])
        cli.main()
        return json.loads(output.read_text())

    return run


def test_the_planner_counts_their_kv_and_offers_only_what_the_engine_takes(twins, bench):
    heads, windows = LAYERS[name := architecture_of(twins[0])]
    flags = "--gpu=H100", "--num-gpus=4", "--dtype=float32", "--kv-cache-memory-bytes=9000000"
    rows = {row["layout"]: row for row in bench("plan", twins[0], *flags)["estimates"]}
    kept = sum(count for count, window in zip(heads, windows, strict=True) if window != 1)
    assert rows["one rank"]["kv_pool_tokens"] == 9_000_000 // (kept * 2 * 16 * 4) > 0
    assert {"tp2", "pp3"} <= set(rows)
    assert ("pp4" in rows) == (name == "UnevenKV")  # the other's second stage would keep nothing


def test_a_stage_that_keeps_no_cache_is_refused(twins):
    loader = ModelLoader(ModelFiles(str(twins[0])), EngineSettings())
    stage, whole = loader.outline(Shard(layers=(layers := range(2, 4)))).model, loader.outline()
    refusal = pytest.raises(SetupError, match="lower any --pipeline-parallel-size")
    with refusal if architecture_of(twins[0]) == "Hybrid" else nullcontext():
        assert KVLayout.of(stage, 16, whole.model, layers).block_bytes > 0


def test_the_benchmark_counts_what_their_steps_read(twins, bench):
    (heads, windows), flags = LAYERS[architecture_of(twins[0])], ["--dtype=float32"]
    (step,) = bench("steps", twins[0], *flags, "--batch-sizes=1", "--num-iters=1")["steps"]
    tensors = load_file(twins[0] / "model.safetensors")
    matrices = sum(t.nbytes for name, t in tensors.items() if t.ndim == 2 and "embed" not in name)
    kept = sum(count for count, window in zip(heads, windows, strict=True) if window != 1)
    tokens = (step["bandwidth_ms"] * 1e6 - matrices) / (kept * 2 * 16 * 4)
    assert 32 < round(tokens) == pytest.approx(tokens)  # the prompt, and a few steps
    assert tokens < 40


def test_a_new_spec_decides_its_hits_and_is_kept_from_a_store(edited, tiny):
    llm, expected = LLM(edited(architectures=["Checkpointed"])), bits(run(LLM(tiny())))
    assert bits(run(llm)) == expected
    cached = run(llm)
    assert (bits(cached), cached[0].num_cached_tokens) == (expected, 14 * 16)  # not 15
    with pytest.raises(SetupError, match="only attention's KV"):
        llm._engine.connect(None)


@pytest.mark.parametrize(("kv_heads", "warns"), [([3, 3, 3, 3, 6, 6], False), ([2, 3], True)])
def test_caches_that_fit_together_badly_are_warned_of(edited, kv_heads, warns):
    keys = {"kv_heads": kv_heads, "windows": [None] * 6, "num_hidden_layers": len(kv_heads)}
    with capture_logs() as logs:
        LLM(edited(architectures=["UnevenKV"], **keys), load_format="dummy")
    assert any("fit together badly" in line["event"] for line in logs) == warns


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


@pytest.fixture
def classifier(edited, monkeypatch):
    monkeypatch.setitem(TASKS, "classify", TaskInfo(generates=False, does="only classifies"))
    monkeypatch.setitem(sys.modules, "llm_engine.tasks.classify", additions)
    return edited(architectures=["Classifier"])


def test_a_new_task_is_a_name_and_a_module(classifier):
    engine = LLM(folder := classifier, dtype="float32", max_num_batched_tokens=16)._engine
    requests = [Request(i, np.int32(prompt), SamplingParams()) for i, prompt in enumerate(PROMPTS)]

    def results(*requests):
        steps = steps_of(engine, *requests)
        return {t.request_id: t.step.embeddings[t.row].tolist() for step in steps for t in step}

    together, model = results(*requests), transformers.LlamaForCausalLM.from_pretrained(folder)
    for request in requests:
        expected = model(torch.tensor(request.prompt)[None]).logits[0, -1].tolist()
        assert together[request.id] == pytest.approx(expected, abs=1e-3)
        assert results(request) == {request.id: together[request.id]}


def test_the_tools_know_that_a_new_task_generates_nothing(classifier, bench):
    assert bench("plan", classifier, "--gpu=H100")["output_len"] == 1
    with pytest.raises(SetupError, match="--runner generate: this model only classifies"):
        LLM(classifier, runner="generate")
    with pytest.raises(SetupError, match=r"needs a model that generates, and .* only classifies"):
        WindowScorer(ModelFiles(str(classifier)), EngineSettings(), 8)


def test_media_without_a_grid_do_not_move_rotary_positions(tiny):
    engine = LLM(tiny("qwen2-vl"))._engine
    backend, images = engine.executor.backend, engine.executor.model.images
    flat = copy.copy(images)
    flat.has_grid = False
    mrope, side = MRopeInput(backend, {"image": images, "tile": flat}), images.patch * images.merge
    pixels, plan = np.zeros((2 * side, 3 * side, 3), np.uint8), SchedulerOutput(1)
    for slot, modality in enumerate(["image", "tile"]):
        media = (Media.of(modality, pixels, 0, 6),)
        request = Request(slot, np.zeros(8, np.int32), SamplingParams(), media=media)
        plan.arrivals.append(NewRequestData(slot, request, request.prompt, 0))
    mrope.fill(plan)
    assert backend.download([mrope.fields["shifts"][:2]])()[0].tolist() == [3 - 6, 0]
