"""Each model's own settings, the shared ones that it is spared, and its share of the GPUs."""

import shlex

import pytest

from llm_gateway import cli
from llm_gateway.fleet import survey
from llm_gateway.fleet.local import LocalProcess
from llm_gateway.model_config import model_configs
from llm_gateway.settings import GatewaySettings
from llm_proto.cli import flags
from llm_proto.errors import SetupError
from llm_proto.survey import ModelSurvey
from tools.generate_flags import find_commands

GIB = 2**30
KINDS = {
    "chat": ("generate", 8192, False, False, 16 * GIB),
    "draft": ("generate", 8192, False, False, 2 * GIB),
    "embed": ("embed", 512, True, False, GIB // 16),
    "rerank": ("score", 512, True, False, GIB),
    "whisper": ("transcribe", 448, False, True, 3 * GIB),
}


@pytest.fixture
def read(tmp_path):
    def values(line="", config=None):
        parser, groups = find_commands()["gateway serve"]
        words = shlex.split(line)
        if config is not None:
            (file := tmp_path / "serve.yaml").write_text(config)
            words.insert(0, f"--config={file}")
        return flags.read_values(parser.parse_args(words), groups)

    return values


@pytest.fixture
def start(read, monkeypatch):
    """The workers that a command line would start, beside so many GPUs of 80 GiB."""
    monkeypatch.setattr(LocalProcess, "start", lambda self: setattr(self, "is_started", True))

    def workers(line, gpus=0):
        def ask(configs):
            kinds = [(KINDS[each.root], each.engine.device != "cpu") for each in configs]
            return [ModelSurvey(*k[:4], (80 * GIB,) * gpus * is_gpu, k[4]) for k, is_gpu in kinds]

        monkeypatch.setattr(survey, "ask_engine", ask)
        values = read(line)
        return cli._start_workers(values, flags.build(GatewaySettings, values)).workers

    return workers


def test_flags_and_a_file_give_each_model_its_own_settings(read):
    by_flags = read(
        "-q int8 --max-num-seqs 4 a --add-model=b -q int4 -dp 2 --port 1 --served-model-name x 'y*'"
        " --add-model c --no-enable-prefix-caching"
    )
    by_file = read(
        config="quantization: int8\nmax-num-seqs: 4\nport: 1\nmodels:\n- a\n"
        "- {model: b, quantization: int4, data-parallel-size: 2, served-model-name: [x, y*]}\n"
        "- {model: c, enable-prefix-caching: no}"
    )
    a, b, c = model_configs(by_flags)
    assert [a, b, c] == model_configs(by_file)
    assert by_flags["port"] == 1
    assert [each.engine.quantization for each in (a, b, c)] == ["int8", "int4", "int8"]
    assert [each.settings.data_parallel_size for each in (a, b, c)] == [1, 2, 1]
    assert [each.engine.enable_prefix_caching for each in (a, b, c)] == [True, True, False]
    assert (c.engine.max_num_seqs, b.names) == (4, (["x"], ["y*"]))


def test_a_models_own_value_wins_and_the_command_line_replaces_or_adds_models(read):
    config = "dtype: half\nmodels:\n- a\n- {model: b, dtype: float}\n- {model: 007, dtype: }"

    def dtypes(line):
        return {each.root: each.engine.dtype for each in model_configs(read(line, config))}

    assert dtypes("--dtype bfloat16") == {"a": "bfloat16", "b": "float", "007": "auto"}
    assert dtypes("c") == {"c": "half"}
    assert [*dtypes("--add-model c")] == ["a", "b", "007", "c"]
    assert [each.root for each in model_configs(read(config="model: [a, b]"))] == ["a", "b"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("models: [a, {model: b, port: 1}]", "gives port to b, but .* whole gateway"),
        ("models: [{model: b, dtpye: half}]", "entry for b that has unknown keys: dtpye"),
        ("models: [a, {dtype: half}]", "names no model in entry 2"),
        ("models: {a: {dtype: half}}", "names no model in entry 1"),
        ("model: a\nmodels: [b]", "both model and models"),
        ("models:", "^Name a model"),
        ("models: [a, {model: b, block-size: 3}]", "^b: --block-size"),
        ("block-size: 3\nmodels: [a, b]", "^--block-size"),
        ("models: [a, {model: b, served-model-name: a}]", "'a' is that of several"),
    ],
)
def test_a_mistake_names_its_model(read, config, cause):
    with pytest.raises(SetupError, match=cause):
        model_configs(read(config=config))


def test_a_shared_flag_is_left_out_only_where_it_cannot_apply(start):
    shared = "--max-model-len 500 --scheduling-policy slo --speculative-config ngram"
    chat, embed, whisper = (each.config.engine for each in start(f"chat embed whisper {shared}"))
    assert [each.max_model_len for each in (chat, embed, whisper)] == [500, 500, None]
    assert [each.scheduling_policy for each in (chat, embed, whisper)] == ["slo", "fcfs", "slo"]
    assert [bool(each.speculative_config) for each in (chat, embed, whisper)] == [True, False, True]
    drafted = start("chat whisper --speculative-config self_draft")
    assert [bool(each.config.engine.speculative_config) for each in drafted] == [True, False]
    # These reach the workers, which refuse them.
    assert start("chat --add-model embed --max-model-len 600")[1].config.engine.max_model_len == 600
    assert start("embed rerank --max-model-len 600")[1].config.engine.max_model_len == 600


def test_roles_and_the_store_are_for_decoders(start):
    workers = start("embed chat whisper --prefill-workers 1 --decode-workers 1")
    assert [each.slot.role for each in workers] == ["both", "prefill", "decode", "both"]
    stores = [any("--kvstore=" in word for word in each.process._command) for each in workers]
    assert stores == [False, True, True, False]


@pytest.mark.parametrize(
    ("line", "gpus", "devices"),
    [
        ("embed chat whisper", 3, [0, 1, 2]),
        ("embed chat --device cuda:1", 3, [1, 2]),
        ("embed --add-model chat -tp 2 -dp 2 --add-model whisper", 6, [0, 1, 1, 5]),
        ("embed --add-model chat --device cuda:0", 2, [1, 0]),
        ("embed rerank whisper chat", 2, [1, 1, 1, 0]),
        ("chat embed draft", 2, [0, 0, 1]),
    ],
)
def test_models_get_gpus_of_their_own_while_there_are_enough(start, line, gpus, devices):
    assert [each.config.engine.device for each in start(line, gpus)] == [
        f"cuda:{index}" for index in devices
    ]


def test_models_on_one_gpu_divide_it_and_start_in_turn(start):
    workers = start("chat embed rerank whisper draft --gpu-memory-utilization 0.8", gpus=1)
    chat, *small, draft = (each.config.engine for each in workers)
    assert not any(each.process.is_started for each in workers)
    assert [each.kv_cache_memory_bytes for each in small] == [GIB // 4, 2 * GIB, 4 * GIB]
    large = [80 * each.gpu_memory_utilization for each in (chat, draft)]
    assert large[0] - 16 == pytest.approx(large[1] - 2, abs=0.02)
    assert 58 < sum(large) + 4.0625 + 6.25 < 0.8 * 80 - 2  # the rest is for contexts and steps

    own = start("chat --add-model draft --gpu-memory-utilization 0.3", gpus=1)
    shares = [each.config.engine.gpu_memory_utilization for each in own]
    assert shares == pytest.approx([0.62, 0.3], abs=0.01)
    (alone, _) = start("chat --add-model embed --device cpu", gpus=1)
    assert alone.process.is_started
    assert alone.config.engine.gpu_memory_utilization == 0.92
    with pytest.raises(SetupError, match="too little memory on cuda:0 for chat, whisper"):
        start("chat whisper --gpu-memory-utilization 0.25", gpus=1)
