"""How the processes start, fail and end."""

import os
import re
import signal
import socket

import openai
import pytest
import safetensors.torch

from llm_proto.addresses import Address
from tests.models import GPT2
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
    with Gateway(tiny(), SLOW, "--drain-timeout=0") as gateway:
        stream = start_stream(gateway.ready())
        (worker,) = gateway.process.children(recursive=True)
        assert any("libtorch" in mapped.path for mapped in worker.memory_maps())
        assert not any("torch" in mapped.path for mapped in gateway.process.memory_maps())
        stalled = socket.create_connection(gateway.address)
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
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
    with Gateway(tiny()) as gateway:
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


def test_a_model_with_no_chat_template_takes_one_from_a_config_file(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }} capital is")
    (tmp_path / "flags.yaml").write_text(f"chat-template: {tmp_path}/chat.jinja\nmax-model-len: 9")
    with Gateway(GPT2, "--config", tmp_path / "flags.yaml") as gateway:
        body = {"messages": [{"role": "user", "content": "France's"}], "temperature": 0}
        _, reply = gateway.ready().call("/v1/chat/completions", body)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (4, 9)


def only_message(server):
    with server:
        assert server.process.wait(PATIENCE) == 1
        (message,) = [line for line in server.log.splitlines() if '"listening"' not in line]
    return message


def test_a_wrong_model_name(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Cannot load the model 'no/such-model'" in only_message(Gateway("no/such-model"))


def test_an_unsupported_architecture(edited):
    folder = edited(architectures=["MambaForCausalLM"])
    assert "MambaForCausalLM is not supported" in only_message(Gateway(folder))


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
