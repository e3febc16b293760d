import psutil
import pytest

from llm_engine import LLM, SamplingParams, SetupError
from llm_engine.backends import contract
from llm_engine.backends.host import free_host_memory, usable_cores

MIB = 2**20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported.*Llama"),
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
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-4] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    assert fingerprint(folder) != original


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
