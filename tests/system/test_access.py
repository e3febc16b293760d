"""API keys, TLS, CORS, and several processes on one port."""

import asyncio
import os
import re
import signal
import ssl

import anthropic
import httpx2
import openai
import pytest
import trustme

import llm_client
from tests.models import SMOL
from tests.servers import PATIENCE, Gateway, children_of, is_gone, wait_for


@pytest.fixture(scope="module")
def secured(worker, tmp_path_factory):
    authority, path = trustme.CA(), tmp_path_factory.mktemp("tls") / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)

    def trust():
        authority.configure_trust(context := ssl.create_default_context())
        return context

    flags = (
        "--api-key",
        "one",
        "two",
        "--ssl-certfile",
        path,
        '--allowed-origins=["https://a.test"]',
    )
    with (
        Gateway(SMOL, "--worker", worker.address, *flags) as gateway,
        httpx2.Client(base_url=f"https://{gateway.ready().address}", verify=trust()) as http,
    ):
        yield gateway, http, trust


def test_only_health_metrics_and_the_page_are_open_over_http(secured):
    _, http, _ = secured
    open_paths = "/health", "/metrics", "/", "/web/{name}"
    paths = http.get("/openapi.json", headers={"x-api-key": "two"}).json()["paths"]
    for path, methods in paths.items():
        for headers in ({}, {"authorization": "Bearer on"}, {"authorization": "one"}):
            reply = http.request(
                next(iter(methods)), re.sub(r"{\w+}", "main.js", path), headers=headers
            )
            assert reply.status_code == (200 if path in open_paths else 401), path


def test_the_sdks_send_keys_over_tls(secured):
    _, http, _ = secured
    options = {"http_client": http, "max_retries": 0}
    assert (
        openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="one", **options).models.list().data
    )
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=http.base_url, api_key="no", **options).messages.create(
            model=SMOL, messages=[], max_tokens=1
        )


def test_a_failed_handshake_disturbs_nobody(secured):
    gateway, http, _ = secured
    with pytest.raises(httpx2.TransportError):
        httpx2.get(f"http://{gateway.address}/health", trust_env=False)
    with pytest.raises(httpx2.ConnectError, match="certificate"):
        httpx2.get(f"https://{gateway.address}/health", trust_env=False)
    assert http.get("/health").status_code == 200
    assert "Traceback" not in gateway.log


def test_grpc_needs_the_key_and_trust(secured):
    gateway, _, trust = secured

    async def models(**options):
        async with llm_client.AsyncClient(gateway.grpc_address, max_retries=0, **options) as client:
            return await client.models()

    assert asyncio.run(models(api_key="two", tls=trust()))
    with pytest.raises(llm_client.AuthenticationFailed):
        asyncio.run(models(api_key="three", tls=trust()))
    with pytest.raises(llm_client.Unavailable, match="certificate"):
        asyncio.run(models(api_key="two", tls=True))


@pytest.mark.parametrize(("origin", "status"), [("https://a.test", 200), ("https://b.test", 400)])
def test_a_browsers_preflight_needs_no_key(secured, origin, status):
    headers = {"origin": origin, "access-control-request-method": "POST"}
    assert secured[1].options("/v1/completions", headers=headers).status_code == status


@pytest.mark.parametrize("ending", ["ctrl-c", "parent killed", "sibling killed"])
def test_several_processes_share_the_port_and_end_together(tiny, ending):
    with Gateway(tiny(), "--api-server-count=3") as gateway:
        children = children_of(gateway.ready().process)
        siblings = [child for child in children if "llm_gateway" in child.cmdline()]
        connections = [gateway.send("/health") for _ in range(40)]
        assert all(connection.getresponse().status == 200 for connection in connections)
        for process in (gateway.process, *siblings):
            assert any(
                c.raddr and c.laddr.port == gateway.address.port for c in process.net_connections()
            )
        assert all(gateway.call("/v1/completions", {"prompt": "a"})[0] == 200 for _ in range(12))
        if ending == "ctrl-c":
            os.killpg(gateway.process.pid, signal.SIGINT)
        else:
            (gateway.process if ending == "parent killed" else siblings[0]).kill()
        status = gateway.process.wait(PATIENCE)
        wait_for(lambda: all(map(is_gone, children)))
        assert (len(siblings), status) == (2, {"ctrl-c": 0, "sibling killed": 1}.get(ending, -9))
        assert "Traceback" not in gateway.log
