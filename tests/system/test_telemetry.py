"""Logs, traces, metrics and latency bounds, across real processes."""

import asyncio
import json
import os
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import TracerProvider

import llm_client
from llm_engine import LLM, SamplingParams
from llm_proto.transport.addresses import Address
from tests.collector import Collector
from tests.servers import PATIENCE, Gateway, Worker, wait_for

SECRET = "my secret plan"
BODY = {"prompt": SECRET * 9, "max_tokens": 12, "ignore_eos": True, "seed": 1}
PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def traced(tiny, collector):
    """The worker exports over HTTP as the environment says, and the gateway over gRPC by flag."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        patch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=a")
        flags = f"--otlp-traces-endpoint={collector.grpc_url}", "--api-server-count=2"
        with pytest.MonkeyPatch.context() as own:
            own.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.http_url)
            own.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
            worker = Worker(tiny(), "--scheduling-policy=slo", "--max-num-seqs=4")
        with worker:
            gateway = Gateway(tiny(), "--worker", worker.address, "--slo-ttft-ms=60000", *flags)
            patch.undo()
            with gateway:
                yield gateway.ready()
                assert SECRET not in gateway.log + worker.log + repr(collector.spans)
                assert "Traceback" not in gateway.log + worker.log


def in_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


def logged(gateway, **fields):
    def lines():
        return [line for line in gateway.events("request") if fields.items() <= line.items()]

    return wait_for(lines)[0]


def test_one_trace_runs_from_the_caller_through_gateway_and_worker(traced, collector):
    trace_id, headers = in_trace()
    reply = traced.send("/v1/completions", BODY | {"n": 2}, headers).getresponse()
    usage = json.load(reply)["usage"]
    root, queue, prefill, decode = collector.trace(trace_id, 4)
    assert [
        (s.name, s.parent, s.resource["service.name"]) for s in (root, queue, prefill, decode)
    ] == [
        ("llm_request", PARENT, "gateway"),
        *((name, root.id, "engine-worker") for name in ("queue", "prefill", "decode")),
    ]
    assert root.resource["team"] == queue.resource["team"] == "a"
    assert root.start < queue.start < prefill.start < decode.start < root.end
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.id": reply.getheader("x-request-id"),
        "gen_ai.request.n": 2,
        "gen_ai.request.max_tokens": 12,
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.completion_tokens": 24,
    }
    assert expected.items() <= root.attributes.items()
    times = [
        root.attributes[f"gen_ai.latency.{n}"]
        for n in ("time_in_queue", "time_to_first_token", "e2e")
    ]
    assert 0 < times[0] < times[1] < times[2]
    line = logged(traced, trace_id=trace_id)
    assert (line["request_id"], line["output_tokens"]) == (expected["gen_ai.request.id"], 24)


def test_the_clients_span_is_the_parent_over_grpc(traced, collector):
    async def call():
        async with llm_client.AsyncClient(traced.grpc_address) as client:
            await client.complete("a", max_tokens=2)

    with TracerProvider().get_tracer("test").start_as_current_span("caller") as span:
        asyncio.run(call())
    ids = span.get_span_context()
    assert collector.trace(f"{ids.trace_id:032x}", 4)[0].parent == f"{ids.span_id:016x}"


def test_a_trace_that_is_not_sampled_is_not_exported_and_a_damaged_one_is_replaced(
    traced, collector
):
    trace_id, headers = in_trace("00")
    assert traced.call("/v1/completions", BODY, headers)[0] == 200
    traced.call("/v1/completions", BODY, {"traceparent": "00-no", "x-request-id": "mine"})
    assert collector.trace(logged(traced, request_id="mine")["trace_id"], 4)[0].parent == ""
    assert logged(traced, trace_id=trace_id)
    assert trace_id not in [span.trace_id for span in collector.spans]


def test_the_metrics_of_all_processes_add_up(traced):
    before, salt = traced.metrics(), secrets.token_hex(4)
    usages = [
        traced.call("/v1/completions", BODY | {"cache_salt": salt})[1]["usage"] for _ in range(16)
    ]
    assert traced.call("/v1/completions", BODY | {"max_tokens": SECRET})[0] == 400
    stream = traced.send("/v1/completions", BODY | {"stream": True, "max_tokens": 900, "n": 64})
    assert stream.getresponse().readline()

    def under_load():  # in one scrape, since each process has its own last heartbeat
        gauges = traced.metrics()
        return (
            gauges["vllm:num_requests_waiting"] > 0 < gauges["vllm:num_requests_running"] and gauges
        )

    assert 0 < wait_for(under_load)["vllm:kv_cache_usage_perc"] < 1
    stream.close()
    wait_for(lambda: (traced.metrics() - before)["throughline_requests_total", "abandoned"])
    wait_for(lambda: traced.metrics()["vllm:kv_cache_usage_perc"] == 0)
    grown = traced.metrics() - before
    outcomes = [grown["throughline_requests_total", o] for o in ("served", "invalid", "abandoned")]
    assert (outcomes, grown["throughline_goodput_requests_total"]) == ([16, 1, 1], 16)
    assert grown["vllm:request_prompt_tokens_sum"] >= sum(u["prompt_tokens"] for u in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grown["vllm:prefix_cache_hits_total"] >= cached > 0
    ended = [grown["vllm:request_success_total", reason] for reason in ("length", "abort")]
    assert (sum(ended), ended[1] > 0) == (16 + 64, True)
    firsts, laters = (
        grown[f"vllm:{name}_seconds_count"]
        for name in ("time_to_first_token", "inter_token_latency")
    )
    assert firsts + laters == grown["vllm:generation_tokens_total"] > 16 * 12
    assert grown["vllm:iteration_tokens_total_count"] > 16 * 12


def test_a_request_is_counted_exactly(scripted):
    gateway = scripted("one two three")
    before = gateway.metrics()
    usage = gateway.call("/v1/completions", {"prompt": "Hi there", "max_tokens": 99})[1]["usage"]
    late = gateway.call(
        "/v1/completions", {"prompt": "Hi there", "max_tokens": 99}, {"x-slo-ttft-ms": "1e-6"}
    )
    assert late[0] == 200
    scripted("one", fails=True).call("/v1/completions", {"prompt": "a", "max_tokens": 99})
    refused = scripted("one", refusals=1).send("/v1/completions", {"prompt": "a"}).getresponse()
    assert (refused.status, refused.getheader("retry-after")) == (503, "1")
    grown = gateway.metrics() - before
    assert grown["vllm:request_generation_tokens_sum"] == 2 * usage["completion_tokens"]
    assert grown["vllm:request_prompt_tokens_sum"] == 2 * usage["prompt_tokens"]
    assert [grown["vllm:request_success_total", r] for r in ("stop", "error")] == [2, 1]
    assert [grown["throughline_requests_total", o] for o in ("served", "failed", "refused")] == [
        2,
        1,
        1,
    ]
    assert grown["throughline_goodput_requests_total"] == 1


@pytest.mark.parametrize("name", ["ttft", "tpot"])
def test_a_bound_that_cannot_be_met_is_refused_at_once(traced, collector, name):
    before, (trace_id, headers) = traced.metrics(), in_trace()
    headers[f"x-slo-{name}-ms"] = "0.001"
    reply = traced.send("/v1/completions", BODY | {"stream": True}, headers).getresponse()
    assert (reply.status, int(reply.getheader("retry-after")) >= 1) == (503, True)
    assert f"{name.upper()} bound" in json.load(reply)["error"]["message"]
    assert (traced.metrics() - before)["vllm:admission_rejections_total", "slo"] == 1
    assert [span.is_error for span in collector.trace(trace_id, 2)] == [True, True]


@pytest.mark.parametrize("text", ["0", "-5", "nan", "soon", ""])
def test_a_bound_that_is_no_positive_number(traced, text):
    status, reply = traced.call("/v1/completions", BODY, {"x-slo-tpot-ms": text})
    assert (status, reply["error"]["param"]) == (400, "x-slo-tpot-ms")


def test_the_slo_policy_does_not_change_the_output(traced, tiny):
    prompts = [[(i * 7 + j) % 250 + 1 for j in range(30 + 90 * i)] for i in range(8)]
    params = {"max_tokens": 40, "seed": 3, "temperature": 1.0, "ignore_eos": True}

    def tokens(i):
        body = {"prompt": prompts[i], "return_token_ids": True, **params}
        bounds = {"x-slo-ttft-ms": str(29_000 - 1000 * i), "x-slo-tpot-ms": "2000"}
        return traced.call("/v1/completions", body, bounds)[1]["choices"][0]["token_ids"]

    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(tokens, range(8)))
    plain = LLM(tiny()).generate(
        [{"prompt_token_ids": p} for p in prompts], SamplingParams(**params)
    )
    assert got == [output.outputs[0].token_ids for output in plain]


def test_a_collector_that_hangs_costs_only_the_spans(tiny, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "9999999")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1/traces"
        flags = "--otlp-traces-endpoint", url, "--enable-log-requests", "--log-format=console"
        with Gateway(tiny(), *flags) as gateway:
            port = int(gateway.logged(r"\] ready .*url=http://127.0.0.1:(\d+)")[1])
            gateway.address = Address("127.0.0.1", port)
            body = {"prompt": "a\x1b[2J\nb", "max_tokens": 2}
            assert gateway.call("/v1/completions", body)[0] == 200
            with silent.accept()[0]:
                assert [gateway.call("/v1/completions", body)[0] for _ in range(20)] == [200] * 20
                os.kill(gateway.process.pid, signal.SIGTERM)
                assert gateway.process.wait(PATIENCE) == 0
            assert r"a\x1b[2J\nb" in gateway.log
            assert "\x1b" not in gateway.log
