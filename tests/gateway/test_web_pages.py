"""Which web pages may call a gateway, by their Origin and Host."""

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from llm_gateway.http.middleware import OriginMiddleware
from llm_gateway.settings import GatewaySettings

PAGE = "https://page.example"


def ask(headers, path="/v1/completions", has_keys=False, on_loopback=True, **settings):
    guard = OriginMiddleware(Response(), GatewaySettings(**settings), has_keys, on_loopback)
    return TestClient(guard, "http://127.0.0.1:8000").post(path, headers=headers)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages", "/reset_prefix_cache"])
def test_a_default_gateway_runs_nothing_for_a_foreign_page(scripted, path):
    gateway, body = scripted("a"), {"prompt": "Hi", "max_tokens": 1}
    blind = {"origin": PAGE, "content-type": "text/plain"}
    rebound = {"origin": "http://page.example:8000", "host": "page.example:8000"}
    for headers, flag in (blind, "--allowed-origins"), (rebound, "--allowed-hosts"):
        status, reply = gateway.call(path, body, headers)
        assert (status, flag in reply["error"]["message"]) == (403, True)
    assert not gateway.requests
    assert gateway.call("/v1/models", None, {"host": "page.example"})[0] == 403
    own = {"origin": f"http://{gateway.address}"}
    assert gateway.call("/v1/completions", body, own)[0] == 200


@pytest.mark.parametrize(
    "origin", [PAGE, "null", "", "http://127.0.0.1:3000", "http://127.0.0.1:8000.page.example"]
)
@pytest.mark.parametrize("on_loopback", [True, False])
def test_any_other_origin_is_foreign(origin, on_loopback):
    reply = ask({"origin": origin}, on_loopback=on_loopback)
    assert reply.status_code == 403
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("allowed", [PAGE, "https://Page.example/", "*"])
def test_an_allowed_page_can_read_the_reply(allowed):
    reply = ask({"origin": PAGE}, allowed_origins=(allowed,))
    assert reply.status_code == 200
    assert reply.headers["access-control-allow-origin"] in (PAGE, "*")


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),  # through a tunnel
        ("LOCALHOST.", 200),
        ("app.localhost", 200),
        ("[::1]:8000", 200),
        ("0.0.0.0:8000", 200),
        ("host.docker.internal:8000", 200),
        ("llm.example:443", 200),
        ("a.team.example", 200),
        ("localhost.page.example", 403),
        ("127.0.0.1.page.example", 403),
        ("192.0.2.1", 403),
        ("[", 403),
    ],
)
def test_on_loopback_only_its_own_names_are_hosts(host, status):
    allowed = "https://LLM.example", "*.team.example"
    assert ask({"host": host}, allowed_hosts=allowed).status_code == status


def test_beyond_loopback_any_name_is_its_own():
    headers = {"host": "llm.example", "origin": "https://llm.example"}
    assert ask(headers, on_loopback=False).status_code == 200


def test_with_keys_any_page_may_try_one_but_not_read_the_metrics():
    headers = {"origin": PAGE, "host": "llm.example"}
    assert ask(headers, has_keys=True).headers["access-control-allow-origin"] == "*"
    assert ask(headers, "/metrics", has_keys=True).status_code == 403
    assert ask({"host": "llm.example"}, "/metrics", has_keys=True).status_code == 200
