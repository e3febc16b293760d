"""Trace contexts and collectors are read as OpenTelemetry's SDK reads them."""

import os

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from llm_proto.observability.traces import TraceContext, _exporter, find_collector

OTLP = "OTEL_EXPORTER_OTLP_"


@pytest.fixture(autouse=True)
def setenv(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


@pytest.mark.parametrize("version", ["00", "01", "fe", "ff"])
@pytest.mark.parametrize("ids", ["11", "01", "10"])
@pytest.mark.parametrize("more", ["", "-more"])
def test_a_traceparent_is_valid_where_the_sdk_says_so(version, ids, more):
    header = f"{version}-{ids[0] * 32}-{ids[1] * 16}-01{more}"
    context = TraceContextTextMapPropagator().extract({"traceparent": header})
    is_valid = trace.get_current_span(context).get_span_context().is_valid
    assert TraceContext(header).trace_id == (ids[0] * 32 if is_valid else None)


@pytest.mark.parametrize("scheme", ["", "http://", "https://"])
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"INSECURE": "True"},
        {"INSECURE": "false"},
        {"TRACES_INSECURE": "true"},
        {"INSECURE": "true", "TRACES_INSECURE": "false"},
    ],
)
def test_spans_are_encrypted_where_the_sdks_are(setenv, scheme, variables):
    variables = variables | {"ENDPOINT": f"{scheme}127.0.0.1:4317"}
    setenv({OTLP + name: value for name, value in variables.items()})
    exporters = _exporter(None), OTLPSpanExporter()  # neither connects until it has spans
    assert exporters[0]._insecure == exporters[1]._insecure
    for exporter in exporters:
        exporter.shutdown()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("collector:4317", ("grpc", "https://collector:4317")),
        ("grpc://collector:4317", ("grpc", "https://collector:4317")),
        ("grpc://localhost:4317", ("grpc", "http://localhost:4317")),
        ("grpc://[::1]:4317", ("grpc", "http://[::1]:4317")),
        ("collector:4318", ("http/protobuf", "https://collector:4318/v1/traces")),
    ],
)
def test_spans_leave_the_machine_in_the_clear_only_if_that_is_asked_for(setenv, given, expected):
    assert find_collector(given) == expected
    setenv({OTLP + "ENDPOINT": given})
    assert find_collector(None) == expected
    setenv({OTLP + "INSECURE": "true"})
    assert find_collector(None)[1] == expected[1].replace("https", "http")


@pytest.mark.parametrize(
    ("name", "value", "is_on"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", False),
        ("OTEL_TRACES_EXPORTER", "None", False),
        ("OTEL_TRACES_EXPORTER", "console", False),
        ("OTEL_TRACES_EXPORTER", "console, otlp", True),
        ("OTEL_TRACES_EXPORTER", "", True),
    ],
)
def test_the_variables_that_turn_the_exporter_off(setenv, name, value, is_on):
    setenv({OTLP + "ENDPOINT": "127.0.0.1:4317", name: value})
    assert (find_collector(None) is not None) == is_on
