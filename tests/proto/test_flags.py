import argparse
import json

import pytest

from llm_gateway.settings import GatewaySettings
from llm_proto import SetupError
from llm_proto.cli import flags
from llm_proto.settings import EngineSettings
from llm_proto.speculation import SpeculativeConfig


def parse(*words):
    parser = argparse.ArgumentParser()
    flags.add_flags(parser, {"engine": EngineSettings})
    values = flags.read_values(parser.parse_args(map(str, words)), [EngineSettings])
    return values["model"], flags.build(EngineSettings, values)


def test_settings_survive_being_passed_on_as_flags():
    settings = EngineSettings(
        enable_prefix_caching=False, enforce_eager=True, max_model_len=64, revision="--odd name"
    )
    assert parse("m", *flags.to_flags(settings)) == ("m", settings)


def test_a_speculative_config_is_the_same_as_a_flag_and_in_a_file(tmp_path):
    (config := tmp_path / "serve.yaml").write_text(
        "speculative-config:\n  model: my model\n  adaptive: false"
    )
    expected = (
        "m",
        EngineSettings(speculative_config=SpeculativeConfig(model="my model", adaptive=False)),
    )
    assert parse("m", "--config", config) == expected
    assert (
        parse("m", "--speculative-config", '{"model": "my model", "adaptive": false}') == expected
    )
    assert parse("m", *flags.to_flags(expected[1])) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_the_config_file(tmp_path, encoding):
    config = tmp_path / "serve.yaml"
    config.write_bytes("model: m\r\nmax-num-seqs: 3\r\nblock_size: 32\r\n".encode(encoding))
    expected = EngineSettings(max_num_seqs=5, block_size=32)
    assert parse("--config", config, "--max-num-seqs", 5) == ("m", expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_num_seq: 3", r"unknown keys: max_num_seq \(did you mean max-num-seqs"),
        ("max_num_seqs: 3\nmax-num-seqs: 4", "sets max-num-seqs twice"),
        ("enforce-eager: true\nno-enforce-eager: true", "sets enforce-eager twice"),
        ("max-num-seqs: 2.5", "--max-num-seqs: expected int.*got float"),
        ("max-model-len: 4,096", "--max-model-len: expected int"),
        ("enforce-eager: maybe", "--enforce-eager: expected bool"),
        ("max-num-seqs=3", "must map"),
        ("a:\n\tb: 1", r"character '\\t'[^$]*line 2"),
        ("```yaml\nblock-size: 32\n```", "character '`'"),
        ("block-size: 24", "--block-size: .*multiple of 16"),
        ("dtype: int3", "--dtype: .*int3"),
        ("- a", "must map"),
        ("a: [", "Cannot read"),
        ("api-key: [secret\nport: 1", r"yaml: (?![^$]*secret).*at line 2"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, content, message):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(SetupError, match=message):
        parse("m", "--config", tmp_path / "c.yaml")


def test_a_config_file_takes_flags_as_they_are_written(tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("model: m\nno-enable-prefix-caching: true")
    assert parse("--config", config) == ("m", EngineSettings(enable_prefix_caching=False))
    assert flags.build(GatewaySettings, {"served_model_name": "a"}).served_model_name == ("a",)


CLEAN = {
    "revision": "0123 😀",
    "kv-cache-memory-bytes": 10**9,
    "step-timeout": 1e-05,
    "enforce-eager": True,
}
REST = "revision: 0123 😀\nstep-timeout: 1e-5\n"


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CLEAN, indent="\t"),
        json.dumps({key: str(value) for key, value in CLEAN.items()}),
        json.dumps(CLEAN | {"kv-cache-memory-bytes": 1e9}),
        REST + "kv-cache-memory-bytes: 1e9\nenforce-eager: Yes # why not\nblock-size:\n",
        REST + "--kv-cache-memory-bytes: 1_000_000_000\n--enforce-eager: 'true'",
        REST + "<<: {kv-cache-memory-bytes: 1000000000, enforce-eager: off}\nenforce-eager: on",
    ],
    ids=["tabs and escapes", "all text", "a point", "exponents", "dashes", "merged"],
)
def test_values_may_be_spelled_as_people_and_programs_spell_them(tmp_path, content):
    (config := tmp_path / "serve").write_text(content, "utf-8")
    expected = EngineSettings(**{key.replace("-", "_"): value for key, value in CLEAN.items()})
    assert parse("m", "--config", config) == ("m", expected)


def test_text_that_looks_like_something_else_stays_text(tmp_path):
    (config := tmp_path / "serve.yaml").write_text(
        "api-key: 0123\nserved-model-name: [1.10, no, 2024-07-18]\nport: 0100"
    )
    flags.add_flags(parser := argparse.ArgumentParser(), {"gateway": GatewaySettings})
    values = flags.read_values(parser.parse_args([f"--config={config}"]), [GatewaySettings])
    assert flags.build(GatewaySettings, values) == GatewaySettings(
        api_key=("0123",), served_model_name=("1.10", "no", "2024-07-18"), port=100
    )
