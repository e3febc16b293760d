"""Attention's variants at their models' real shapes, compiled for real GPUs."""

import functools
import json
import os
import subprocess
import sys

import pytest

SHARED_BYTES = {90: 232448, 80: 166912, 89: 101376}
# By model: the arguments of `AttentionShape`, and then of `HeadOptions`.
LAYERS = {
    "gpt-oss": ({"heads": 64, "kv_heads": 8, "head_size": 64, "window": 128}, {}),
    "gemma 2": ({"heads": 16, "kv_heads": 8, "head_size": 256, "soft_cap": 50.0}, {}),
    "gemma 2 27b": ({"heads": 32, "kv_heads": 16, "head_size": 128, "soft_cap": 50.0}, {}),
    "gemma 4 sliding": (
        {"heads": 32, "kv_heads": 16, "head_size": 256, "window": 1024, "sees_ahead": True},
        {"value_eps": 1e-6},
    ),
    "gemma 4 full": (
        {"heads": 32, "kv_heads": 4, "head_size": 512},
        {"value_eps": 1e-6, "has_values": False},
    ),
    "mimo": (
        {"heads": 64, "kv_heads": 8, "head_size": 192, "v_head_size": 128, "window": 128},
        {"value_scale": 0.707},
    ),
    "llama 4": (
        {"heads": 40, "kv_heads": 8, "head_size": 128, "window": 8192, "is_chunked": True},
        {"is_interleaved": True},
    ),
    "t5": ({"heads": 16, "kv_heads": 16, "head_size": 64}, {}),
}
REACHES = {"t5": 128}  # of position biases
WITH_SINKS = "gpt-oss", "mimo"
WIDEST = "gemma 4 full", "mimo"
MODES = {
    "plain": {"batch_invariant": False},
    "invariant": {"batch_invariant": True},
    "fp8": {"batch_invariant": True, "kv_cache_dtype": "fp8"},
}
CASES = {
    90: [(name, "invariant") for name in LAYERS]
    + [(name, mode) for name in WIDEST for mode in ("plain", "fp8")],
    80: [("gemma 4 full", "invariant")],
    89: [(name, "invariant") for name in WIDEST],
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, pytestconfig):
    @functools.cache
    def launches(capability):
        cases = [
            [MODES[mode], "attention_variant", *LAYERS[name], name in WITH_SINKS, REACHES.get(name)]
            for name, mode in CASES[capability]
        ]
        (path := tmp_path_factory.mktemp("cases") / "cases.json").write_text(json.dumps(cases))
        done = subprocess.run(
            [sys.executable, "-m", "tests.cuda.dry_run", str(capability), path, "{}", "--cases"],
            env=os.environ | {"TRITON_INTERPRET": "0"},
            cwd=pytestconfig.rootpath,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return dict(zip(CASES[capability], json.loads(done.stdout), strict=True))

    return launches


@pytest.mark.parametrize("capability", CASES)
def test_each_fits_in_shared_memory(compiled, capability):
    for case, launches in compiled(capability).items():
        assert len(launches) == 2  # of decode, and of prefill
        assert all(each["shared"] <= SHARED_BYTES[capability] for each in launches), case


def test_on_hopper_none_spills_and_each_loads_ahead(compiled):
    for case, (decode, prefill) in compiled(90).items():
        assert prefill["wgmma"], case
        for each in decode, prefill:
            assert not each["stack"], case
            assert not each["serialized"], case
            assert all(loop["async_loads"] for loop in each["main_loops"]), case


@pytest.mark.parametrize("name", WIDEST)
def test_invariant_decode_and_prefill_sum_alike(compiled, name):
    def arithmetic(each):
        tiling = each["T"]
        return each["matrix_instructions"], tiling["keys"], tiling["rows"] / each["warps"]

    decode, prefill = compiled(90)[name, "invariant"]
    assert arithmetic(decode) == arithmetic(prefill)
