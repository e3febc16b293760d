"""What would keep the kernels below an H100's limits, as their launches and machine code show it.

None of this proves that a kernel is fast.
"""

import json
import math
import os
import subprocess
import sys

import pytest

from tools.gpu_check.scan_steps import REAL_SCANS

MULTIPROCESSORS, REGISTERS, SHARED_BYTES, MOST_PROGRAMS = 132, 65536, 228 * 1024, 32
BYTES_IN_FLIGHT = 2e6  # 3.0 TB/s for 0.7 microseconds
INVARIANT = {"batch_invariant": True}


def layer(hidden, queries, keys, inner, ranks=1):
    """The rows, inputs and gating of a layer's matrices, on one of its ranks."""
    return [
        ((queries + 2 * keys) // ranks, hidden, False),
        (hidden, queries // ranks, False),
        (2 * inner // ranks, hidden, True),
        (hidden, inner // ranks, False),
    ]


LLAMA_8B = layer(4096, 4096, 1024, 14336)
OTHER_MATRICES = layer(2048, 2048, 512, 8192) + layer(4096, 4096, 1024, 14336, ranks=8)
*_, GATE_AND_UP, DOWN = LLAMA_8B
QWEN3_30B, MIXTRAL = (128, 8, 2048, 768), (8, 2, 4096, 14336)
GPT_OSS_20B = 32, 4, 2880, 2880
# By the form and the shape, the tokens of each launch.
PRODUCTS = {
    **{("bf16", *shape): (1,) for shape in OTHER_MATRICES},
    **{(form, *shape): (1, 4096) for form in ("bf16", "fp8") for shape in LLAMA_8B},
    **{(form, *DOWN): (1, 64, 128, 256, 512, 4096) for form in ("bf16", "fp8")},
    ("int4 with zeros", *LLAMA_8B[0]): (4096,),
    **{(form, *DOWN): (1,) for form in ("nvfp4", "q8_0", "q4_k", "q5_0", "q6_k")},
    **{(form, *GATE_AND_UP): (4096,) for form in ("nvfp4", "q6_k")},
    **{(form, 2048, 8192, False): (1, 128, 4096) for form in ("bf16", "fp8")},
    **{
        (form, *shape): (1, 4096)
        for form in ("fp8 in blocks", "int8", "int4", "int4 with zeros")
        for shape in (GATE_AND_UP, DOWN)
    },
}
EXPERTS = {
    ("bf16", *QWEN3_30B): (1, 512, 4096),
    ("bf16", *MIXTRAL): (1, 4096),
    ("fp8 in blocks", *QWEN3_30B): (1, 4096),
    ("int4 with zeros", *MIXTRAL): (1, 4096),
    ("mxfp4", *GPT_OSS_20B): (1, 4096),
}
HEADS = [(32, 8, 64, 0), (32, 8, 128, 0), (16, 8, 256, 0), (16, 1, 576, 512)]
ATTENTION = [
    (mode, kv, *heads) for heads in HEADS for mode in (False, True) for kv in ("auto", "fp8")
]
# The second has drafts, other pages and another number of them.
SCANS = [(model, *pool) for model in REAL_SCANS for pool in ((0, 2**15), (3, 3 * 128))]
GATED_NORMS = [(4096, 128, False), (10240, 1280, True), (8192, 8192, True)]
WALKS = {"_causal_conv", "_selective_scan", "_ssd_scan", "_delta_rule"}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory, pytestconfig):
    """By the op, its case and any tokens, its launches."""
    cases = {
        (op, *case, tokens): [INVARIANT, op, *case, tokens]
        for op, table in (("product", PRODUCTS), ("experts", EXPERTS))
        for case, counts in table.items()
        for tokens in counts
    }
    for mode, kv, *heads in ATTENTION:
        settings = {"batch_invariant": mode, "kv_cache_dtype": kv}
        cases["attention", mode, kv, *heads] = [settings, "attention", *heads]
    for op, table in (("scan", SCANS), ("gate", GATED_NORMS)):
        cases |= {(op, *case): [{}, op, *case] for case in table}
    (path := tmp_path_factory.mktemp("cases") / "cases.json").write_text(
        json.dumps([*cases.values()])
    )
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.dry_run", "90", path, "{}", "--cases"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(cases, json.loads(done.stdout), strict=True))


@pytest.fixture(scope="module")
def launches(compiled):
    """Those that multiply tiles."""
    return {case: own for case, own in compiled.items() if case[0] not in ("scan", "gate")}


@pytest.fixture(scope="module")
def walks(compiled):
    """Of each scan's launches, the one that has its state."""
    return {case: [x for x in compiled["scan", *case] if x["name"] in WALKS] for case in SCANS}


def offenders(launches, is_right, keeps=lambda case: True):
    """The cases with a launch that is not right. At least one must be checked."""
    checked = [(case, each) for case, own in launches.items() if keeps(case) for each in own]
    assert checked
    found = [(case, each) for case, each in checked if not is_right(each)]
    print(*found, sep="\n")  # pytest would cut them short
    return [case for case, _ in found]


def resident(launch):
    each = min(
        REGISTERS // (32 * launch["warps"] * -(-launch["registers"] // 8) * 8),
        SHARED_BYTES // (launch["shared"] + 1024),
        MOST_PROGRAMS,
    )
    return min(math.prod(launch["grid"]), MULTIPROCESSORS * each)


def is_large_at_one_row(case):
    op, form, rows, inputs, *_, tokens = case
    size = {"bf16": 2, "int4": 0.5}.get(str(form).split()[0], 1)
    return op == "product" and tokens == 1 and rows * inputs * size > 8e6


def test_nothing_spills_or_is_beyond_shared_memory(compiled):
    assert not offenders(compiled, lambda each: each["stack"] == 0 and each["shared"] <= 232448)


def test_each_main_loop_loads_ahead_and_no_wgmma_is_serialized(launches):
    def is_pipelined(each):
        loops = each["main_loops"]
        if loops:
            return all(loop["async_loads"] and not loop["spills"] for loop in loops)
        # The compiler unrolls a short loop whole. A program of a split product has one segment.
        segments = each["S"]["segments"] if each["T"]["split"] else 1
        return each["F"]["turns"] <= 16 * segments and each["async_loads"]

    assert not offenders(launches, is_pipelined)
    assert not offenders(launches, lambda each: not each["serialized"])


def test_no_register_is_written_while_a_wgmma_reads_it(launches):
    assert not offenders(launches, lambda each: not each["overwrites_operands"])


def test_fp8_products_use_fp8_tensor_cores_and_the_others_wgmma(launches):
    def is_fp8(case):
        return str(case[1]).startswith("fp8")

    def is_16_bits(case):
        return case[0] != "attention" and not is_fp8(case)

    assert not offenders(launches, lambda x: x["matrix_instructions"] == ["QGMMA 32"], is_fp8)
    assert not offenders(launches, lambda x: x["matrix_instructions"] == ["HGMMA 16"], is_16_bits)
    assert not offenders(launches, lambda each: each["matrix_instructions"])


def test_decoding_fp4_keeps_up_with_the_memory(launches):
    """An H100 has time for five bit operations on each byte that it reads. Half must do."""

    def is_lean(each):
        read = each["T"]["rows"] * each["F"]["depth"] * each["F"]["bits"] / 8
        work = 32 * each["warps"] * max(loop["bit_operations"] for loop in each["main_loops"])
        return work <= 2.5 * read

    assert not offenders(launches, is_lean, lambda case: "fp4" in str(case[1]) and case[-1] == 1)


def test_all_tiles_of_an_invariant_op_sum_alike_and_without_atomics(launches):
    def arithmetic(each):
        if each["name"] != "attend":
            return each["matrix_instructions"], each["F"], each.get("S", {}).get("segments")
        tiling = each["T"]
        order = {name: tiling[name] for name in ("keys", "segment", "doubling", "shares_rows")}
        return each["matrix_instructions"], order, tiling["rows"] / each["warps"]

    by_op = {}
    for case, own in launches.items():
        if case[:2] == ("attention", True):
            by_op[case] = own
        elif case[0] != "attention":
            for matrix, each in enumerate(own):
                by_op.setdefault((case[:-1], matrix), []).append(each)
    assert sum(len({json.dumps(x["T"]) for x in own}) > 1 for own in by_op.values()) > 20
    for op, own in by_op.items():
        assert all(arithmetic(each) == arithmetic(own[0]) for each in own), op
    assert not offenders(launches, lambda each: not each["atomics"])


def test_one_row_times_a_large_matrix_fills_the_device(launches):
    least = 0.7 * MULTIPROCESSORS
    assert not offenders(launches, lambda x: math.prod(x["grid"]) >= least, is_large_at_one_row)


def test_decode_keeps_enough_loads_in_flight(launches):
    def has_enough(each):
        tile = each["T"]
        if each["name"] == "attend":
            width = tile["size"] + (tile["rest"] or tile["size"])
            stage = tile["keys"] * width * each["kv_bytes"]
        else:
            stage = tile["rows"] * tile["unroll"] * (64 if each["F"]["family"] == "packed" else 128)
        return resident(each) * (each["stages"] - 1) * stage >= BYTES_IN_FLIGHT

    decode = {
        case: [own[0] | {"kv_bytes": 1 if case[2] == "fp8" else 2}]
        for case, own in launches.items()
        if case[0] == "attention"
    }
    assert not offenders(decode, has_enough)
    assert not offenders(launches, has_enough, is_large_at_one_row)
    assert not offenders(launches, has_enough, lambda case: (case[0], case[-1]) == ("experts", 1))


def test_a_large_batch_reuses_what_it_loads(launches):
    def reuses(each):
        tokens, rows = each["T"]["tokens"], each["T"]["rows"]
        return tokens * rows / (tokens + rows) >= 64

    assert not offenders(launches, reuses, lambda case: case[-1] == 4096)


def test_experts_take_their_tile_by_their_load(launches):
    tiles = [launches["experts", "bf16", *QWEN3_30B, n][0]["T"]["tokens"] for n in (1, 512, 4096)]
    assert tiles == sorted(set(tiles))


@pytest.mark.parametrize("invariant", [False, True])
def test_latent_prefill_shares_each_key_among_a_full_tile(launches, invariant):
    _, prefill = launches["attention", invariant, "auto", *HEADS[-1]]
    assert 576 * 2 / prefill["T"]["rows"] <= 18
    assert prefill["matrix_instructions"] == ["HGMMA 16"]


def test_a_scan_has_one_machine_code_for_prompts_and_drafts_in_any_pool(walks):
    for model in REAL_SCANS:
        (prompt,), (drafted,) = (own for case, own in walks.items() if case[0] == model)
        assert prompt["hash"] == drafted["hash"], model
    assert not offenders(walks, lambda each: each["wide_loads"] and not each["atomics"])


def test_one_sequences_scan_fills_the_device_and_many_keep_enough_loads_in_flight(compiled, walks):
    def has_enough(each):
        tile = 4 * each["T"]["channels"] * each["T"]["elements"]
        return resident(each | {"grid": (each["grid"][0], 64)}) * tile >= BYTES_IN_FLIGHT

    def is_matrix(case):
        return "conv" not in case[0]

    assert not offenders(walks, has_enough, is_matrix)
    for case in SCANS:  # a convolution's few channels are enough only with a prompt's many rows
        if is_matrix(case) or not case[1]:
            assert math.prod(compiled["scan", *case][0]["grid"]) >= MULTIPROCESSORS, case
