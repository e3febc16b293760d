"""vLLM's environment variables."""

import pytest
from structlog.testing import capture_logs

from llm_proto.cli.environment import VllmVariables
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings, TelemetrySettings
from tests.servers import Gateway, children_of


def warnings_of(variables):
    with capture_logs() as lines:
        variables.warn()
    return [line["names"] for line in lines]


def test_each_is_honoured_or_named(monkeypatch):
    assert warnings_of(VllmVariables([EngineSettings])) == []
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "WARNING")
    monkeypatch.setenv("VLLM_USE_V1", "1")
    worker = VllmVariables([EngineSettings, TelemetrySettings])
    assert worker.defaults == {"batch_invariant": False, "log_level": "warning"}
    assert warnings_of(worker) == ["VLLM_USE_V1"]
    no_engine = VllmVariables([TelemetrySettings])
    assert warnings_of(no_engine) == ["VLLM_BATCH_INVARIANT VLLM_USE_V1"]


def test_a_value_with_no_meaning_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "maybe")
    with pytest.raises(SetupError, match="VLLM_BATCH_INVARIANT is 'maybe'"):
        VllmVariables([EngineSettings])


def test_a_gateway_passes_them_to_its_worker_and_warns_once(tiny):
    env = {"VLLM_BATCH_INVARIANT": "0", "VLLM_API_KEY": "k", "VLLM_PORT": "hush", "VLLM_X": ""}
    with Gateway(tiny(), env=env) as gateway:
        (worker,) = children_of(gateway.ready().process)
        assert "--no-batch-invariant" in worker.cmdline()
        assert gateway.call("/v1/models")[0] == 401
        (warning,) = gateway.events("ignoring variables of vLLM")
        assert warning["names"] == "VLLM_PORT VLLM_X"
        assert "hush" not in gateway.log
