"""Named keys, their limits and wildcard names, on a gateway of two processes."""

import asyncio
import http.client
import json
from contextlib import closing

import anthropic
import openai
import pytest
from grpclib import Status

import llm_client
from tests.families.checkpoints import save_adapter
from tests.gateway.bodies import ASK, CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, PLAIN, RESPONSES
from tests.servers import Gateway, wait_for

SECRET = "sk-hunter2-"
LIMITS = {
    "free": {},
    "counted": {},
    "five": {"requests_per_minute": 5},
    "one": {"requests_per_minute": 1},
    "patient": {"tokens_per_minute": 600},
    "choices": {"tokens_per_minute": 60},
    "vectors": {"tokens_per_minute": 60},
    "single": {"max_concurrency": 1},
    "leaver": {"tokens_per_minute": 60},
}
BRIEF = {"prompt": "Hi", "max_tokens": 1}
# More than sockets hold, so it lasts until its client reads or leaves.
LONG = {"prompt": [5] * 10, "n": 128, "max_tokens": 900, "ignore_eos": True, "stream": True}
BOTH = range(16)  # so many new connections reach both processes


def write_keys(file, limits):
    file.write_text(json.dumps({name: {"key": SECRET + name} | limits[name] for name in limits}))


def key(name):
    return {"x-api-key": SECRET + name}


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    write_keys(file := tmp_path_factory.mktemp("team") / "keys.json", LIMITS)
    return file


@pytest.fixture(scope="module")
def team(tiny, key_file):
    save_adapter(tiny(), folder := key_file.parent / "adapter", seed=0)
    adapter = {"name": "claude-tuned", "path": str(folder), "base_model_name": str(tiny())}
    flags = "--api-key-file", key_file, "--api-key", f"{SECRET}flag", "--api-server-count=2"
    flags += "--served-model-name", "claude-*", "claude-bert", "--lora-modules", json.dumps(adapter)
    with Gateway(tiny(), *flags, others=[tiny("bert")]) as gateway:
        yield gateway.ready()
        assert SECRET not in gateway.log + repr(gateway.metrics())
        assert "Traceback" not in gateway.log


def ask(gateway, name, body=BRIEF, path=COMPLETIONS):
    """The status, the Retry-After and the JSON of a reply."""
    with closing(gateway.send(path, body, key(name))) as connection:
        reply = connection.getresponse()
        return reply.status, int(reply.getheader("retry-after", 0)), json.load(reply)


def statuses(gateway, name):
    return [ask(gateway, name)[0] for _ in BOTH]


def logged(gateway, name, outcome, count=1):
    def lines():
        events = gateway.events("request")
        found = [e for e in events if (e["key_name"], e["outcome"]) == (name, outcome)]
        return found if len(found) >= count else None

    return wait_for(lines)


def test_a_limit_holds_for_all_processes_together_and_for_its_key_alone(team):
    found = statuses(team, "five")
    assert found[:5] == [200] * 5
    assert found.count(200) < 8  # one more is due every 12 s
    assert statuses(team, "free") == statuses(team, "flag") == [200] * len(BOTH)
    assert {line["cause"] for line in logged(team, "five", "limited")} == {"requests"}
    assert logged(team, "#1", "served")


def test_each_sdk_takes_a_refusal_for_a_rate_limit(team):
    async def over_grpc():
        async with llm_client.AsyncClient(
            team.grpc_address, api_key=secret, max_retries=0
        ) as client:
            await client.complete("Hi")

    secret, url = SECRET + "one", f"http://{team.address}"
    assert ask(team, "one")[0] == 200
    with openai.OpenAI(base_url=f"{url}/v1", api_key=secret, max_retries=0) as client:
        for path in (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS):
            model = "claude-bert" if path == EMBEDDINGS else "claude-x"
            with pytest.raises(openai.RateLimitError, match="requests_per_minute of 1") as raised:
                client.post(path[3:], cast_to=object, body=PLAIN[path] | {"model": model})
            assert raised.value.code == "rate_limit_exceeded"
            assert 1 <= int(raised.value.response.headers["retry-after"]) <= 60
    with (
        anthropic.Anthropic(base_url=url, api_key=secret, max_retries=0) as client,
        pytest.raises(anthropic.RateLimitError) as raised,
    ):
        client.messages.create(model="claude-x", messages=ASK, max_tokens=1, stream=True)
    assert raised.value.body["error"]["type"] == "rate_limit_error"
    with pytest.raises(llm_client.RateLimited, match="requests_per_minute of 1") as raised:
        asyncio.run(over_grpc())
    assert raised.value.__cause__.status == Status.RESOURCE_EXHAUSTED
    assert ask(team, "one", PLAIN[MESSAGES], f"{MESSAGES}/count_tokens")[0] == 200
    wait_for(lambda: team.metrics()["throughline_key_refusals_total", "one"] == 6)


def test_the_client_gets_through_with_one_retry_after_the_wait_that_it_is_told(team):
    async def twice():
        options = {"api_key": SECRET + "patient", "max_retries": 1}
        async with llm_client.AsyncClient(team.grpc_address, **options) as client:
            return [await client.complete([5] * size, max_tokens=1) for size in (600, 15)]

    assert [reply.usage.prompt_tokens for reply in asyncio.run(twice())] == [600, 15]


def test_every_choice_and_every_input_to_embed_counts(team):
    # These keys get a token a second, so a wait tells what they were charged.
    body = {"prompt": [5] * 10, "n": 8, "max_tokens": 50, "ignore_eos": True}
    assert ask(team, "choices", body)[2]["usage"]["total_tokens"] == 410
    status, seconds, _ = ask(team, "choices", {"prompt": [5] * 60})
    assert (status, 350 < seconds <= 410) == (429, True)
    inputs = {"model": "claude-bert", "input": [[5] * 10] * 6}
    assert [ask(team, "vectors", inputs, EMBEDDINGS)[0] for _ in range(2)] == [200, 429]
    (line,) = logged(team, "vectors", "served")
    assert (line["prompt_tokens"], line["output_tokens"]) == (60, 0)
    status, _, reply = ask(team, "vectors", inputs | {"input": [[5] * 10] * 7}, EMBEDDINGS)
    assert (status, reply["error"]["code"]) == (400, "token_limit_exceeded")


def test_a_client_that_leaves_frees_its_slot(team):
    with closing(team.send(COMPLETIONS, LONG, key("single"))) as stream:
        reply = stream.getresponse()
        assert reply.readline()
        assert set(statuses(team, "single")) == {429}
        reply.close()
    logged(team, "single", "abandoned")
    assert set(statuses(team, "single")) == {200}


def test_a_client_that_leaves_is_charged_what_it_used(team):
    with (
        closing(team.send(COMPLETIONS, LONG, key("leaver"))) as stream,
        stream.getresponse() as reply,
    ):
        assert all(reply.readline() for _ in range(1000))
    (line,) = logged(team, "leaver", "abandoned")
    used = line["prompt_tokens"] + line["output_tokens"]
    assert 500 <= used < 128 * 900
    assert used - 60 < ask(team, "leaver", {"prompt": [5] * 60})[1] <= used


def test_the_log_and_the_metrics_have_the_usage_that_the_replies_give(team):
    assert ("throughline_key_output_tokens_total", "counted") in team.metrics()  # from the start
    body = {"prompt": [7] * 40, "n": 2, "max_tokens": 3, "ignore_eos": True}
    usages = [ask(team, "counted", body)[2]["usage"] for _ in BOTH]
    expected = {
        "prompt_tokens": 40 * len(BOTH),
        "cached_tokens": sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages),
        "output_tokens": 6 * len(BOTH),
    }
    lines, metrics = logged(team, "counted", "served", len(BOTH)), team.metrics()
    for name, total in expected.items():
        assert metrics[f"throughline_key_{name}_total", "counted"] == total > 0
        assert sum(line[name] for line in lines) == total
    assert metrics["throughline_key_requests_total", "counted"] == len(BOTH)


def test_a_pattern_comes_after_names_and_adapters_and_is_never_listed_or_counted(team, tiny):
    def card(name):
        return team.call(f"/v1/models/{name}", None, key("free"))[1]

    listed = {card["id"] for card in team.call("/v1/models", None, key("free"))[1]["data"]}
    assert listed == {str(tiny()), "claude-bert", "claude-tuned"}
    roots = [card(f"claude-{name}")["root"] for name in ("opus", "bert", "tuned")]
    assert (roots[:2], roots[2].endswith("adapter")) == ([str(tiny()), str(tiny("bert"))], True)
    assert ask(team, "free", BRIEF | {"model": "claude-opus"})[2]["model"] == "claude-opus"
    assert "claude-opus" not in team.log + repr(team.metrics())
    status, _, reply = ask(team, "free", BRIEF | {"model": "gpt-5"})
    assert (status, "* is a wildcard" in reply["error"]["message"]) == (404, True)


def test_keys_are_added_and_revoked_while_it_runs_and_a_bad_file_changes_nothing(team, key_file):
    def after(change, event):
        start = len(team.log)
        change()
        wait_for(lambda: len(team.events(event, start)) == 2)
        return set(statuses(team, "new"))

    assert after(lambda: write_keys(key_file, LIMITS | {"new": {}}), "keys reloaded") == {200}
    assert after(lambda: key_file.write_text(f"new: '{SECRET}"), "keys not reloaded") == {200}
    with closing(http.client.HTTPConnection(*team.address)) as slow:
        slow.request("POST", COMPLETIONS, headers=key("new") | {"content-length": "2"})
        assert after(lambda: write_keys(key_file, LIMITS), "keys reloaded") == {401}
        slow.send(b"{}")  # its key was still good when its headers came
        assert slow.getresponse().status == 401
    assert team.metrics()["throughline_key_requests_total", "new"] == 2 * len(BOTH)
