"""Sparse attention on the cuda backend: a whole model, and the machine code at the real shapes."""

import json
import math
import os
import subprocess
import sys

import pytest

from llm_engine import LLM, SamplingParams
from tests.cuda.test_engine import bits, load, run
from tests.cuda.test_hybrids import DRAFTS
from tests.devices import ON_GPU
from tests.models import random_prompts
from tests.parallel.ranks import assert_alike

# Heads on a rank, the indexer's heads, and whether its pairs are neighbours.
DEEPSEEK, GLM = (128, 64, False), (8, 32, True)
STEPS = [(DEEPSEEK, "auto"), (DEEPSEEK, "fp8"), (GLM, "auto")]
PRODUCTS = "score_positions", "attend_chosen"


@pytest.mark.parametrize("family", ["glm5"] + ["deepseek3.2"] * ON_GPU)
def test_in_graphs_with_drafts_and_from_a_cached_prefix(edited, family):
    length, new, count = (700, 24, 300) if ON_GPU else (15, 4, 6)
    folder, settings = edited(family=family, index_topk=count), {"dtype": "float32"}
    prompt = [*random_prompts([length])[0], 64, 65]
    if not ON_GPU:
        settings |= {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    params = SamplingParams(
        temperature=2, seed=2, max_tokens=new, allowed_token_ids=[64, 65], logprobs=0
    )
    llm = load(folder, speculative_config=DRAFTS, batch_invariant=True, **settings)
    first, again = run(llm, [prompt], params), run(llm, [prompt], params)
    reference = LLM(folder, backend="reference", device="cpu", **settings)
    assert_alike(first, run(reference, [prompt], params))
    assert llm._engine.scheduler.stats.draft_tokens > 0
    assert (bits(again), again[0].num_cached_tokens) == (bits(first), length // 16 * 16 or 16)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter would take minutes")
@pytest.mark.parametrize("kv", ["auto", "fp8"])
def test_in_16_bits_no_chunking_changes_a_bit(edited, kv):
    folder, prompts = edited(family="glm5", index_topk=300), random_prompts([900, 310, 5])
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=2)
    settings = {"batch_invariant": True, "kv_cache_dtype": kv}
    whole, chunked = (load(folder, long_prefill_token_threshold=n, **settings) for n in (0, 7))
    assert bits(run(whole, prompts, params)) == bits(run(chunked, prompts, params))


@pytest.fixture(scope="module")
def compile_for(tmp_path_factory, pytestconfig):
    def launches(capability, steps, *flags):
        """For each step, the launches of one token and those of 8,192."""
        cases = [
            [{"kv_cache_dtype": kv}, "sparse", *shape, tokens]
            for shape, kv in steps
            for tokens in (1, 8192)
        ]
        (path := tmp_path_factory.mktemp("cases") / "cases.json").write_text(json.dumps(cases))
        command = "-m", "tests.cuda.dry_run", str(capability), path, "{}", "--cases", *flags
        done = subprocess.run(
            [sys.executable, *command],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            cwd=pytestconfig.rootpath,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        return list(zip(found[::2], found[1::2], strict=True))

    return launches


def test_on_an_h100_one_machine_code_serves_decode_and_prefill_and_loads_ahead(compile_for):
    for (_, kv), (decode, prefill) in zip(STEPS, compile_for(90, STEPS), strict=True):
        assert {x["hash"] for x in prefill} == {
            x["hash"] for x in decode if x["name"] != "merge_chosen"
        }
        for each in decode:
            assert (each["stack"], each["serialized"]) == (0, False), each
            assert each["shared"] <= 232448, each
        score, attend = (each for each in decode if each["name"] in PRODUCTS)
        for each in score, attend:
            assert each["main_loops"], each
            # Triton does not pipeline 8-bit entries that go to a product through registers.
            assert kv == "fp8" or all(loop["async_loads"] for loop in each["main_loops"]), each
        assert score["matrix_instructions"] == ["HGMMA 16"]
        assert math.prod(score["grid"]) >= 132
        assert attend["grid"][1] == 2048 // 256
        # The scores of 8,192 tokens would take 5 GiB at once.
        turns = [each["grid"][0] for each in prefill if each["name"] == "select_positions"]
        assert (sum(turns), max(turns) * 163840 * 4) == (8192, 80 * 2**30 // 128)


@pytest.mark.parametrize(
    ("capability", "kv", "flags", "shared"),
    [(89, "auto", [], 101376), (90, "fp8", ["--old-ptxas"], 232448)],
)
def test_it_suits_a_small_card_and_an_old_assembler(compile_for, capability, kv, flags, shared):
    for decode, _ in compile_for(capability, [(DEEPSEEK, kv)], *flags):
        for each in decode:
            assert each["shared"] <= shared, each
            assert not each["wgmma_of_registers"], each
