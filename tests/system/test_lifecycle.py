"""How the processes start, fail and end."""

import os
import re
import signal
import socket

import openai
import pytest
import safetensors.torch

from llm_proto.transport.addresses import Address
from tests.fork_server import UNFORKED
from tests.models import VOCAB
from tests.scripted import ScriptedWorker
from tests.servers import PATIENCE, Gateway, Worker, is_gone, wait_for

# One token a step, so that a long request keeps the small model busy for as long as a test needs.
SLOW = "--max-num-seqs=1"
LONG = {"prompt": "Hi", "n": 64, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}


def start_stream(gateway):
    stream = gateway.client().completions.create(model=gateway.model, stream=True, **LONG)
    next(stream)
    return stream


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ended_gateway_leaves_no_process(tiny, number):
    with Gateway(tiny(), SLOW, "--drain-timeout=0", env=UNFORKED) as gateway:
        stream = start_stream(gateway.ready())
        (worker,) = gateway.process.children(recursive=True)
        assert any("libtorch" in mapped.path for mapped in worker.memory_maps())
        assert not any("torch" in mapped.path for mapped in gateway.process.memory_maps())
        stalled = socket.create_connection(gateway.address)
        stalled.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
        gateway.call("/health")
        os.killpg(gateway.process.pid, number)
        if number != signal.SIGKILL:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert gateway.process.wait(PATIENCE) == 0
        wait_for(lambda: is_gone(worker))
        stalled.close()
        assert "Traceback" not in gateway.log


def test_ctrl_c_while_the_model_loads(tiny):
    with Gateway(tiny(), env=UNFORKED) as gateway:
        (worker,) = wait_for(gateway.process.children)
        os.killpg(gateway.process.pid, signal.SIGINT)
        gateway.process.wait(PATIENCE)
        wait_for(lambda: is_gone(worker))
        assert "Traceback" not in gateway.log


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "lost|reset|closed"), (signal.SIGSTOP, "silent")]
)
def test_the_wait_for_a_lost_worker_is_bounded_and_it_can_come_back(tiny, number, cause):
    with (
        Worker(tiny(), SLOW) as worker,
        Gateway(tiny(), "--worker", worker.address, "--handoff-timeout=1") as gateway,
    ):
        stream = start_stream(gateway.ready())
        worker.process.send_signal(number)
        with pytest.raises(openai.APIError, match="no other took the request within 1 s"):
            list(stream)
        assert re.search(cause, gateway.events("worker unavailable")[0]["cause"], re.I)
        assert gateway.call("/health")[0] == 503
        assert gateway.call("/v1/completions", {"prompt": "Hi"})[0] == 503
        worker.process.kill()
        worker.process.wait()
        with Worker(tiny(), listen=worker.address):
            wait_for(lambda: gateway.call("/health")[0] == 200)
            assert gateway.call("/v1/completions", {"prompt": "Hi"})[0] == 200
        assert "Traceback" not in gateway.log


def test_scores_that_are_not_finite_fail_that_request_alone(edited):
    path = edited(family="qwen3") / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    weights["model.embed_tokens.weight"][7] = float("nan")
    safetensors.torch.save_file(weights, path)
    with Gateway(path.parent, "--served-model-name", "a", "b") as gateway:
        create = gateway.ready().client().completions.create
        poisoned = {"model": "b", "prompt": [1], "logit_bias": {7: 100}}
        stream = create(**poisoned, stream=True)
        next(stream)
        with pytest.raises(openai.APIError, match="not finite"):
            next(stream)
        with pytest.raises(openai.InternalServerError, match="not finite"):
            create(**poisoned)
        assert create(model="a", prompt=[1], logit_bias={7: -100}).usage.completion_tokens > 1


def test_a_model_with_no_chat_template_takes_one_from_a_config_file(edited, tmp_path):
    ((folder := edited()) / "chat_template.jinja").unlink()
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }} capital is")
    (tmp_path / "flags.yaml").write_text(f"chat-template: {tmp_path}/chat.jinja\nmax-model-len: 24")
    with Gateway(folder, "--config", tmp_path / "flags.yaml") as gateway:
        body = {"messages": [{"role": "user", "content": "France's"}], "ignore_eos": True}
        _, reply = gateway.ready().call("/v1/chat/completions", body)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (19, 24)


@pytest.fixture(scope="module")
def cramped(tiny):
    """A gateway that was started with room for 128 files, and whose every event is large."""
    worker, shell = ScriptedWorker(VOCAB), ("sh", "-c", 'ulimit -Sn 128 && exec "$@"', "sh")
    worker.script = [5] * 16
    flags = "--worker", worker.address, "--client-write-timeout=0.5"
    with Gateway(tiny(), *flags, "--served-model-name", "m" * 4096, within=shell) as gateway:
        yield gateway.ready()


def test_a_gateway_takes_more_connections_than_its_shell_would_allow(cramped):
    connections = [cramped.send("/v1/completions", b"{", {"Content-Length": 9}) for _ in range(200)]
    wait_for(lambda: cramped.process.num_fds() > 200)
    assert cramped.call("/health")[0] == 200
    for connection in connections:
        connection.close()


def test_a_stalled_reader_loses_its_socket_as_well_as_its_request(cramped):
    connection = cramped.send("/v1/completions", {"prompt": "a", "n": 128, "stream": True})
    assert cramped.event("request")["cause"] == "stalled"
    client = connection.sock.getsockname()
    wait_for(lambda: client not in [c.raddr for c in cramped.process.net_connections()])
    assert cramped.call("/v1/completions", {"prompt": "a"})[0] == 200
    assert "Traceback" not in cramped.log
    connection.close()


def only_message(server):
    with server:
        assert server.process.wait(PATIENCE) == 1
        (message,) = [line for line in server.log.splitlines() if '"listening"' not in line]
    return message


def test_a_wrong_model_name(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Cannot load the model 'no/such-model'" in only_message(Gateway("no/such-model"))


def test_an_unsupported_architecture(edited):
    folder = edited(architectures=["RwkvForCausalLM"])
    assert "RwkvForCausalLM is not supported" in only_message(Gateway(folder))


def test_too_little_memory(tiny):
    assert "too little memory" in only_message(Gateway(tiny(), "--kv-cache-memory-bytes", 2**50))


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address.of(taken)
        for server in (Gateway(tiny(), "--port", address.port), Worker(tiny(), listen=address)):
            assert f"{address}: address already in use" in only_message(server)


def test_flags_that_cannot_work(tiny):
    assert "--max-num-seqs: expected int >= 1" in only_message(Gateway(tiny(), "--max-num-seqs=0"))
    remote = Gateway(tiny(), "--worker=127.0.0.1:1", "--dtype=float32")
    assert "--dtype=float32 has no effect with --worker" in only_message(remote)
