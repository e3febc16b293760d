import errno
import resource

import psutil
import pytest
import torch

from llm_engine import LLM, SamplingParams, SetupError
from llm_engine.backends import contract
from llm_engine.backends.host import free_host_memory, usable_cores
from llm_engine.models import checkpoint
from llm_engine.models.dtypes import choose_dtype

MIB = 2**20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["RwkvForCausalLM"]}, "RwkvForCausalLM is not supported.*Llama"),
        ({"quantization_config": {"bits": 4}}, "Quantized"),
        ({"hidden_act": "relu"}, "relu.*hidden_act"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2"),
        ({"intermediate_size": 99}, r"gate_proj.*\[100, 72\].*\[99, 72\]"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(edited, changes, message):
    with pytest.raises(SetupError, match=message):
        LLM(edited(**changes))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", None, "safetensors files only"),
        ("model.safetensors", b"cut", "Cannot read the weights"),
        ("config.json", b"{", "Cannot read.*config.json"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", None, "no tokenizer.json"),
    ],
)
def test_a_missing_or_damaged_file_is_named(edited, file, content, message):
    path = edited(family="qwen3") / file
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(SetupError, match=message):
        LLM(path.parent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 1025}, "context length is 1,024"),
        ({"backend": "tpu"}, "no backend 'tpu'.*cpu"),
        ({"device": "abacus"}, "Cannot use the device 'abacus'"),
        ({"kv_cache_memory_bytes": 10_000}, "too little memory.*32 tokens"),
        ({"kv_cache_memory_bytes": 2**50}, "too little memory.*is free"),
    ],
)
def test_settings_that_cannot_work_are_explained(tiny, settings, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny(), **settings)


def test_weights_that_do_not_fit_are_refused_before_loading(tiny, monkeypatch):
    monkeypatch.setattr(contract, "free_host_memory", lambda: 1000)
    with pytest.raises(SetupError, match="too little memory: the weights take"):
        LLM(tiny())


def beyond_the_address_space(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    "fail",
    [
        beyond_the_address_space,
        raising(MemoryError()),
        raising(OSError(errno.ENOMEM, "Cannot allocate memory")),
        raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")),
    ],
)
@pytest.mark.parametrize("where", ["models.checkpoint.safe_open", "startup.create_backend"])
def test_running_out_of_memory_is_one_message(tiny, monkeypatch, fail, where):
    monkeypatch.setattr(f"llm_engine.{where}", fail)
    with pytest.raises(SetupError, match=r"^There is too little memory to start[^\n]*$"):
        LLM(tiny())


def test_so_is_a_file_that_cannot_be_mapped_under_a_limit(edited, monkeypatch):
    folder, real = edited(family="qwen3"), checkpoint.safe_open
    with (folder / "model.safetensors").open("ab") as file:
        file.truncate(2**36)  # sparse

    def limited(*arguments, **options):
        before = resource.getrlimit(resource.RLIMIT_AS)
        most = psutil.Process().memory_info().vms + 2**33
        resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
        try:
            return real(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)

    monkeypatch.setattr(checkpoint, "safe_open", limited)
    with pytest.raises(SetupError, match=r"too little memory to start.*ulimit"):
        LLM(folder)


def test_other_failures_are_not_called_a_lack_of_memory(tiny, monkeypatch):
    monkeypatch.setattr(checkpoint, "safe_open", raising(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        LLM(tiny())


@pytest.mark.parametrize(
    ("config", "on_cpu", "on_gpu"),
    [
        ({}, "float16", "bfloat16"),
        ({"dtype": "float32"}, "float16", "bfloat16"),
        ({"torch_dtype": "float16"}, "float16", "float16"),
        ({"dtype": None, "text_config": {"dtype": "bfloat16"}}, "bfloat16", "bfloat16"),
        ({"model_type": "gemma3_text", "dtype": "float32"}, "bfloat16", "bfloat16"),
        ({"model_type": "glm4", "dtype": "float16"}, "bfloat16", "bfloat16"),
        ({"text_config": {"model_type": "gemma2", "dtype": "float16"}}, "bfloat16", "bfloat16"),
    ],
)
def test_the_default_dtype(config, on_cpu, on_gpu):
    chosen = [choose_dtype("auto", config, rounds) for rounds in (False, True)]
    assert chosen == [getattr(torch, on_cpu), getattr(torch, on_gpu)]


def test_what_could_overflow_float16_does_not_run_in_it(tiny):
    for llm in (LLM(tiny("gemma3")), LLM(tiny("qwen3"), model_impl="transformers")):
        assert llm._engine.executor.backend.dtype == torch.bfloat16
    with pytest.raises(SetupError, match="--dtype half: gemma3_text models overflow float16"):
        LLM(tiny("gemma3"), dtype="half")


def test_the_pool_is_sized_from_memory_and_touched_only_as_it_is_used(tiny, monkeypatch):
    monkeypatch.setattr(contract, "free_host_memory", lambda: 2048 * MIB)
    folder, before = tiny(), psutil.Process().memory_info().rss
    llm = LLM(folder)
    llm.generate("a" * 500, SamplingParams(), use_tqdm=False)
    assert sum(cache.blocks.nbytes for cache in llm._engine.executor.batch.caches) == 1024 * MIB
    assert psutil.Process().memory_info().rss - before < 100 * MIB


def test_the_fingerprint_follows_weights_and_formats(tiny, edited):
    def fingerprint(folder, **settings):
        return LLM(folder, **settings)._engine.scheduler.fingerprint

    folder, original = edited(family="qwen3"), fingerprint(tiny("qwen3"))
    assert fingerprint(folder, threads=1) == original != fingerprint(folder, dtype="float32")
    changes = [{"quantization": "int8"}, {"kv_cache_dtype": "fp8"}, {"block_size": 32}]
    changes += [{"backend": "reference"}, {"runner": "pooling"}, {"model_impl": "transformers"}]
    others = [fingerprint(folder, **change) for change in changes]
    assert len({original, *others}) == 1 + len(changes)
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-4] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    assert fingerprint(folder) != original
    assert fingerprint(folder, model_impl="transformers") != others[-1]


V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": 1,
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": 100 * MIB,
    "sys/fs/cgroup/pod/memory.current": 70 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {10 * MIB}",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/hidden\n2:cpu,cpuacct:/hidden",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MIB}",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 100000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [V2, V1])
def test_control_group_limits_count(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (free_host_memory(tmp_path), usable_cores(tmp_path)) == (40 * MIB, 1)
