"""Who is in a fleet: trust, like models, the admin routes, several models, and routing."""

import asyncio
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors.torch
import trustme
from grpclib import GRPCError

import llm_client
from llm_engine import LLM
from llm_proto import SamplingParams, wire
from llm_proto.request import Request
from llm_proto.transport.addresses import Address
from llm_proto.wire import messages
from tests.collector import Collector
from tests.models import VOCAB, random_prompts
from tests.scripted import ScriptedWorker
from tests.servers import ADMIN, ADMIN_HEADERS, PATIENCE, Gateway, Worker, connect, wait_for
from tests.system.fleet.proxy import Proxy
from tests.system.fleet.streams import FAULTY, KINDS, PLUGIN, Streams

TOKEN = {"THROUGHLINE_WORKER_TOKEN": "open sesame"}
HELLO = {"prompt": "Hello", "max_tokens": 8, "seed": 1}


@pytest.fixture(scope="module")
def pair(tiny):
    with (
        Worker(tiny(), FAULTY, env=PLUGIN | TOKEN) as first,
        Worker(tiny(), FAULTY, env=PLUGIN | TOKEN) as second,
    ):
        yield first.address, second.address


def cause_of(gateway, address):
    """Why the gateway refuses the worker."""

    def refusals():
        return [e for e in gateway.events("worker refused") if e["address"] == str(address)]

    cause = wait_for(refusals)[0]["cause"]
    (listed,) = [worker for worker in gateway.admin() if worker["address"] == str(address)]
    assert listed["state"] == "down"
    return cause


def test_the_token_is_never_sent(tiny, pair):
    with (
        Proxy(pair[0]) as proxy,
        Gateway(tiny(), "--worker", proxy.address, env=TOKEN) as gateway,
    ):
        assert gateway.ready().call("/v1/completions", HELLO)[0] == 200
        assert str(tiny()).encode() in proxy.seen
        assert b"sesame" not in proxy.seen + gateway.log.encode()


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "it has a token"), (["--worker-token=x"], "has another token")]
)
def test_a_gateway_needs_the_token(tiny, pair, flags, cause):
    with Gateway(tiny(), "--worker", pair[0], ADMIN, *flags) as gateway:
        assert cause in cause_of(gateway, pair[0])
        assert gateway.call("/health")[0] == 503


def test_a_worker_takes_no_request_in_place_of_a_proof(pair):
    async def submit():
        async with connect(pair[0]) as stream:
            assert (await stream.recv_message()).HasField("challenge")
            request = wire.encode_submit([Request(1, np.int32([5]), SamplingParams())])
            await stream.send_message(messages.GatewayMessage(submit=request))
            await stream.recv_message()
            await stream.end()
            await stream.recv_trailing_metadata()

    with pytest.raises(GRPCError, match="another token"):
        asyncio.run(submit())


def test_a_worker_needs_the_token_and_the_protocol(tiny):
    tokenless, newer, wrong = (ScriptedWorker(VOCAB) for _ in range(3))
    wrong.welcome.proof.digest = b"short"
    newer.welcome.protocol_version = 99
    flags = ADMIN, "--worker", tokenless.address, newer.address, wrong.address
    with Gateway(tiny(), *flags, env=TOKEN) as gateway:
        assert "does not have the gateway's token" in cause_of(gateway, tokenless.address)
        assert "does not have the gateway's token" in cause_of(gateway, wrong.address)
        assert "speaks protocol 99" in cause_of(gateway, newer.address)


def test_a_worker_with_no_token_stays_on_loopback(tiny):
    with Worker(tiny(), listen="0.0.0.0:0") as worker:
        assert worker.process.wait(PATIENCE) == 1
        assert "--allow-unauthenticated" in worker.log


def test_tls_checks_both_ends(tiny, tmp_path):
    authority, stranger = trustme.CA(), trustme.CA()
    ca, own, wrong = (tmp_path / name for name in ("ca", "own", "wrong"))
    authority.cert_pem.write_to_path(ca)
    stranger.cert_pem.write_to_path(wrong)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(own)
    with (
        Worker(tiny(), "--ssl-certfile", own, "--ssl-ca-certs", ca) as worker,
        Proxy(worker.address) as proxy,
        ExitStack() as stack,
    ):
        name = f"--worker=localhost:{proxy.address.port}"
        good, distrustful, anonymous, plain = (
            stack.enter_context(Gateway(tiny(), name, *flags))
            for flags in (
                ["--worker-ca-certs", ca, "--worker-certfile", own],
                ["--worker-ca-certs", wrong, "--worker-certfile", own],
                ["--worker-ca-certs", ca],
                [],
            )
        )
        assert good.ready().call("/v1/completions", HELLO)[0] == 200
        assert str(tiny()).encode() not in proxy.seen
        assert "certificate verify failed" in distrustful.event("worker unavailable")["cause"]
        for gateway in (distrustful, anonymous, plain):
            gateway.event("worker unavailable")
            assert gateway.call("/health")[0] == 503


def test_a_worker_with_another_model_is_refused(tiny, tmp_path):
    folders = {n: shutil.copytree(tiny("qwen3"), tmp_path / n) for n in ("a", "b", "same")}
    for name, rows in (("a", slice(None)), ("b", slice(7, 8))):  # a sample misses the second
        weights = safetensors.torch.load_file(path := folders[name] / "model.safetensors")
        weights["model.embed_tokens.weight"][rows, -1] += 1
        safetensors.torch.save_file(weights, path)
    path = folders["a"] / "tokenizer.json"
    path.write_text(path.read_text().replace("<eos>", "<end>"))
    with ExitStack() as stack:
        a, b, same = (stack.enter_context(Worker(folder)) for folder in folders.values())
        gateway = stack.enter_context(Gateway(tiny("qwen3"), ADMIN, "--worker", same.address))
        for worker, cause in ((a, "in its tokenizer.json and weights"), (b, "weights differ")):
            gateway.ready().admin("add", worker.address)
            assert cause in cause_of(gateway, worker.address)
        assert gateway.call("/v1/completions", HELLO)[0] == 200
        gateway.admin("remove", same.address)  # with it goes what the others were held to
        assert gateway.workers_when_idle(1)[0]["address"] == b.address


def test_workers_are_added_drained_and_removed_in_every_process(tiny, pair):
    flags = ADMIN, "--api-key=user", "--api-server-count=2", "--worker", pair[0]
    with Gateway(tiny(), *flags, env=TOKEN) as gateway:
        for headers in ({}, {"x-api-key": "user"}):
            assert gateway.ready().call("/admin/workers", None, headers)[0] == 401
        for action, address in (("add", "a"), ("drain", pair[1]), ("remove", ""), ("add", 5)):
            status, reply = gateway.call(
                f"/admin/workers/{action}", {"address": address}, ADMIN_HEADERS
            )
            assert (status, reply["error"]["param"]) == (400, "address")

        def all_say(*states):
            return all([w["state"] for w in gateway.admin()] == [*states] for _ in range(12))

        def served():
            for _ in range(12):
                assert gateway.call("/v1/completions", HELLO, {"x-api-key": "user"})[0] == 200
            return [gateway.metrics()["vllm:request_success_total", engine] for engine in "01"]

        name = f"localhost:{Address.parse(pair[1]).port}"
        gateway.admin("add", name)
        gateway.admin("drain", pair[0])
        wait_for(lambda: all_say("draining", "ready"))
        assert served() == [0, 12]
        gateway.admin("add", pair[0])
        gateway.admin("remove", name)
        wait_for(lambda: all_say("ready"))
        assert served() == [12, 12]


def test_the_admin_routes_are_off_with_no_key(gateway):
    status, reply = gateway.call("/admin/workers")
    assert (status, "--admin-key" in reply["error"]["message"]) == (401, True)


def test_a_handoff_is_a_span_of_the_one_trace(tiny, pair, undisturbed):
    with Collector() as collector:
        flags = ADMIN, f"--otlp-traces-endpoint={collector.grpc_url}", "--worker", pair[0]
        with Gateway(tiny(), *flags, env=TOKEN | {"OTEL_BSP_SCHEDULE_DELAY": "50"}) as gateway:
            streams = Streams(gateway.ready(), {"greedy": KINDS["greedy"]}).under_way()
            gateway.admin("add", pair[1])
            gateway.admin("drain", pair[0])
            assert streams.replies()["greedy"] == undisturbed["greedy"]
            request, handoff = collector.trace(gateway.event("request")["trace_id"], 2)
    assert (request.name, handoff.name) == ("llm_request", "handoff")
    assert handoff.attributes["throughline.to_engine"] == 1


@pytest.mark.parametrize(("policy", "cached"), [("prefix", 96), ("round-robin", 0)])
def test_a_prefix_that_another_gateway_sent_is_found(tiny, pair, policy, cached):
    flags = ADMIN, "--worker", *pair
    bodies = [
        {"prompt": p, "max_tokens": 1, "cache_salt": policy} for p in random_prompts([99] * 4)
    ]
    with (
        Gateway(tiny(), *flags, "--routing-policy=round-robin", env=TOKEN) as first,
        Gateway(tiny(), *flags, f"--routing-policy={policy}", env=TOKEN) as second,
    ):

        def hits(gateway, order):
            gateway.ready().workers_when_idle(2)
            replies = [gateway.call("/v1/completions", bodies[i])[1] for i in order]
            return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

        assert hits(first, [0, 1, 2, 3]) == [0] * 4
        found = hits(second, [0, 2, 1, 3])  # turn by turn, two of these go to the wrong worker
        assert sorted(found) == [cached, cached, 96, 96]


def test_several_models_share_a_port(tiny, undisturbed):
    names = "--served-model-name", "a", "b"
    with Gateway(tiny(), *names, others=[tiny("gpt2")]) as both:
        second = LLM(tiny("gpt2"))

        def alone(prompt, **options):
            return second.generate(prompt, SamplingParams(**options))[0].outputs[0].text

        assert [card["id"] for card in both.ready().call("/v1/models")[1]["data"]] == ["a", "b"]
        replies = Streams(
            both, {name: KINDS["greedy"] | {"model": name} for name in "ab"}
        ).replies()
        assert replies["a"] == undisturbed["greedy"] != replies["b"]
        assert replies["b"][0]["text"] == alone(**KINDS["greedy"])
        status, reply = both.call("/v1/completions", HELLO | {"model": "c"})
        assert (status, "Use 'a' or 'b'" in reply["error"]["message"]) == (404, True)
        assert [both.metrics()["vllm:generation_tokens_total", name] for name in "ab"] == [200] * 2

        async def over_grpc():
            async with llm_client.AsyncClient(both.grpc_address) as client:
                return (await client.complete("Hello", model="b", max_tokens=8, seed=1)).text

        assert asyncio.run(over_grpc()) == alone(**HELLO)
