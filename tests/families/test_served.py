"""Adapters, images and embeddings through a gateway."""

import asyncio
import base64
import http.server
import os
import signal
import threading

import numpy as np
import pytest

from llm_client import AsyncClient, Image
from llm_engine import LLM, LoRARequest, SamplingParams
from llm_proto.errors import InvalidRequest
from llm_text import ImageSource
from llm_text.media import urls
from tests.families.checkpoints import asking, data_url, file_of, picture, save_adapter
from tests.servers import ADMIN, ADMIN_HEADERS, Gateway
from tests.system.fleet.streams import FAULTY, LONG, PLUGIN, Streams

CHAT, LOAD, UNLOAD = "/v1/chat/completions", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SHORT = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
PNG = file_of(picture())


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [save_adapter(tiny(), tmp_path_factory.mktemp("adapter"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def shared(tiny, adapters):
    """Three models, behind two processes."""
    first = f'{{"name": "first", "path": "{adapters[0]}", "base_model_name": "text"}}'
    flags = ["--served-model-name", "text", "vision", "bert", "--lora-modules", first, ADMIN]
    flags += ["--allowed-media-domains=127.0.0.1", "--api-server-count=2"]
    with Gateway(tiny(), *flags, others=[tiny("idefics3"), tiny("bert")]) as gateway:
        gateway.ready()
        # At once, whichever process answers.
        assert [len(names(gateway)) for _ in range(30)] == [4] * 30
        yield gateway


@pytest.fixture
def served(shared):
    yield shared
    assert "Traceback" not in shared.log


def names(gateway):
    return {card["id"]: card["parent"] for card in gateway.call("/v1/models")[1]["data"]}


def complete(gateway, model):
    status, reply = gateway.call("/v1/completions", SHORT | {"model": model, "prompt": "Once"})
    return reply["choices"][0]["text"] if status == 200 else status


def with_sdk(gateway, call):
    async def run():
        async with AsyncClient(gateway.grpc_address) as client:
            return await call(client)

    return asyncio.run(run())


def test_adapters_come_and_go_for_every_process(tiny, served, adapters):
    loras = [None, *(LoRARequest("a", 1, folder) for folder in adapters)]
    results = LLM(tiny(), enable_lora=True).generate(
        ["Once"] * 3, SamplingParams(**SHORT), lora_request=loras
    )
    plain, first, second = (result.outputs[0].text for result in results)
    assert len({plain, first, second}) == 3
    assert [complete(served, name) for name in ("text", "first", "new")] == [plain, first, 404]
    body = {"lora_name": "new", "lora_path": str(adapters[1]), "base_model_name": "text"}
    for path in (LOAD, UNLOAD, f"{LOAD}%0A"):
        assert served.call(path, body)[0] == 401
    assert served.call(LOAD, body, ADMIN_HEADERS)[0] == 200
    assert {complete(served, "new") for _ in range(12)} == {second}
    assert names(served)["new"] == "text"
    body["lora_path"] = str(adapters[0])
    assert "is taken" in served.call(LOAD, body, ADMIN_HEADERS)[1]["error"]["message"]
    assert served.call(LOAD, body | {"load_inplace": True}, ADMIN_HEADERS)[0] == 200
    assert {complete(served, "new") for _ in range(12)} == {first}
    assert [served.call(UNLOAD, body, ADMIN_HEADERS)[0] for _ in range(2)] == [200, 404]
    assert {complete(served, "new") for _ in range(12)} == {404}


def test_an_adapter_for_another_model_is_refused(tiny, served, tmp_path):
    wrong = save_adapter(tiny("qwen3"), tmp_path, 0)
    for changes, message in [
        ({}, "it is for another model"),
        ({"lora_name": "bert"}, "is a model's name"),
        ({"base_model_name": None}, "it must be 'text' or 'vision' or 'bert'"),
    ]:
        body = {"lora_name": "wrong", "lora_path": str(wrong), "base_model_name": "text"}
        status, reply = served.call(LOAD, body | changes, ADMIN_HEADERS)
        assert (status, message in reply["error"]["message"]) == (400, True)
    assert "wrong" not in names(served)
    with Gateway(tiny(), f"--lora-modules=wrong={wrong}") as gateway:
        assert gateway.process.wait() == 1
        assert "--lora-modules wrong: Cannot use the adapter" in gateway.log


def test_an_image_in_each_dialect(tiny, served):
    (offline,) = LLM(tiny("idefics3")).chat(asking(PNG, "What?"), SamplingParams(**SHORT))
    expected, common = offline.outputs[0].text, SHORT | {"model": "vision"}
    _, reply = served.call(CHAT, common | {"messages": asking(PNG, "What?")})
    assert reply["choices"][0]["message"]["content"] == expected
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    body = common | {"messages": [{"role": "user", "content": content}]}
    assert served.call("/v1/messages", body)[1]["content"][0]["text"] == expected
    counted = served.call("/v1/messages/count_tokens", body)[1]
    assert counted["input_tokens"] == len(offline.prompt_token_ids)
    content = [
        {"type": "input_image", "image_url": data_url(PNG)},
        {"type": "input_text", "text": "What?"},
    ]
    _, reply = served.call(
        "/v1/responses", common | {"input": [{"role": "user", "content": content}]}
    )
    assert reply["output"][0]["content"][0]["text"] == expected
    for source in (PNG, data_url(PNG)):
        messages = [{"role": "user", "content": [Image(source), "What?"]}]
        assert with_sdk(served, lambda c, m=messages: c.chat(m, **common)).text == expected


def test_a_large_photo_is_taken_and_a_damaged_one_named(served):
    noise = np.random.default_rng(0).bytes(2000 * 1500 * 3)
    (photo := picture(2000, 1500)).frombytes(noise)
    body = SHORT | {"model": "vision"}
    assert served.call(CHAT, body | {"messages": asking(photo)})[0] == 200
    status, reply = served.call(CHAT, body | {"messages": asking(PNG[:200])})
    assert (status, reply["error"]["code"], reply["error"]["param"]) == (
        400,
        "invalid_image",
        "messages",
    )


def test_a_damaged_image_is_named_by_its_place_in_each_dialect(served):
    source = {"type": "base64", "data": base64.b64encode(PNG[:200]).decode()}
    block = {"type": "image", "source": source}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    part = {"type": "input_image", "image_url": data_url(PNG[:200])}
    for path, field, content, place in [
        ("messages", "messages", [block], "messages[0].content[0]"),
        ("messages", "messages", [result], "messages[0].content[0].content[0]"),
        ("responses", "input", [part], "input[0].content[0]"),
    ]:
        system = {"system" if path == "messages" else "instructions": "Be brief."}
        body = SHORT | system | {"model": "vision", field: [{"role": "user", "content": content}]}
        status, reply = served.call(f"/v1/{path}", body)
        assert (status, reply["error"]["message"].partition(":")[0]) == (400, place), reply


@pytest.fixture
def site():
    """A server of pictures. As localhost, it stands for a host that is not allowed."""
    asked, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moved = {"/near": "/png", "/loop": "/loop", "/far": f"http://localhost:{port}/png"}
            self.send_response(302 if self.path in moved else 404 if self.path == "/gone" else 200)
            self.send_header("location", moved.get(self.path, ""))
            self.end_headers()
            self.wfile.write(PNG)
            while self.path == "/drip" and not over.wait(0.02):
                self.wfile.write(b" ")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port, server.asked = server.server_port, asked
        threading.Thread(target=server.serve_forever).start()
        yield server
        over.set()
        server.shutdown()


def test_only_allowed_hosts_are_asked(served, site):
    def ask(url):
        _, reply = served.call(CHAT, SHORT | {"model": "vision", "messages": asking(url)})
        return reply["error"]["message"] if "error" in reply else reply["choices"]

    port = site.server_port
    assert ask(f"http://127.0.0.1:{port}/near") == ask(PNG)
    site.asked.clear()
    for url in (
        f"127.0.0.1:{port}/far",
        f"localhost:{port}/png",
        f"127.0.0.1@localhost:{port}/png",
    ):
        assert "'localhost' is not in --allowed-media-domains" in ask(f"http://{url}")
    assert site.asked == ["/far"]
    assert "more than 5 redirects" in ask(f"http://127.0.0.1:{port}/loop")
    assert "answered with 404" in ask(f"http://127.0.0.1:{port}/gone")


def test_a_fetch_is_bounded_in_time_and_size(site, monkeypatch):
    source = ImageSource(f"http://127.0.0.1:{site.server_port}/drip", "image")
    with pytest.raises(InvalidRequest, match="not in --allowed-media-domains"):
        urls.UrlReader([]).read([source])
    monkeypatch.setattr("llm_text.media.source.MAX_FILE_BYTES", len(PNG) + 3)
    with pytest.raises(InvalidRequest, match="over the limit"):
        urls.UrlReader(["127.0.0.1"]).read([source])
    monkeypatch.undo()
    monkeypatch.setattr(urls, "FETCH_SECONDS", 0.3)
    with pytest.raises(InvalidRequest, match="did not arrive within"):
        urls.UrlReader(["127.0.0.1"]).read([source])


def test_embeddings(tiny, served):
    texts, client = ["one", "two, and some more"], served.client()
    offline = LLM(tiny("bert")).embed(texts)
    expected, ids = [r.outputs.embedding for r in offline], [r.prompt_token_ids for r in offline]
    for options in ({"input": texts}, {"input": ids, "encoding_format": "float"}):
        reply = client.embeddings.create(model="bert", **options)
        assert [item.embedding for item in reply.data] == expected
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert with_sdk(served, lambda c: c.embed(texts, model="bert")) == expected
    reply = client.embeddings.create(model="bert", input=["a"] * 2048, dimensions=5)
    assert {len(item.embedding) for item in reply.data} == {5}
    for path, body, message in [
        ("embeddings", {"model": "bert", "input": "a" * 700}, "set truncate_prompt_tokens"),
        ("embeddings", {"model": "bert", "input": []}, "input: it has no tokens"),
        ("embeddings", {"model": "bert", "input": ["a"] * 2049}, "the limit is 2,048"),
        ("embeddings", {"model": "text", "input": "a"}, "--runner pooling"),
        ("completions", {"model": "bert", "prompt": "a"}, "Use /v1/embeddings"),
    ]:
        status, reply = served.call(f"/v1/{path}", body)
        assert (status, message in reply["error"]["message"]) == (400, True), reply


def test_an_encoder_has_no_use_for_a_kv_store(tiny):
    with Gateway(tiny("bert"), "--kvstore=local") as gateway:
        assert gateway.process.wait() == 1
        assert "--kvstore is of no use to this model" in gateway.log


def test_streams_with_images_and_adapters_survive_a_kill(tiny, tmp_path):
    model = tiny("qwen2-vl")
    adapter = save_adapter(model, tmp_path, 0)
    body = LONG | {"messages": asking(PNG, "What?")}
    bodies = {"image": body, "both": body | {"model": "own"}}
    flags = "--data-parallel-size=2", f"--lora-modules=own={adapter}", FAULTY, ADMIN
    flags += (f"--max-image-memory-bytes={2 * 48 * 40 * 3}",)  # what the two streams have
    with Gateway(model, *flags, env=PLUGIN) as gateway:
        victim, other = gateway.ready().workers_when_idle(2)
        gateway.admin("drain", other["address"])
        undisturbed = Streams(gateway, bodies).replies()
        streams = Streams(gateway, bodies).under_way()
        assert "Too many images" in gateway.call(CHAT, body)[1]["error"]["message"]
        gateway.admin("add", other["address"])
        os.kill(victim["pid"], signal.SIGKILL)
        assert streams.replies() == undisturbed
        assert len(gateway.events("handed off")) == 2
    assert undisturbed["image"][0]["text"] != undisturbed["both"][0]["text"]
