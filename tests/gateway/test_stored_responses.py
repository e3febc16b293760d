"""Stored responses, conversations and compaction, through the openai SDK and started gateways."""

import json
from pathlib import Path

import openai
import pytest
import valkey
from openai.types.conversations import ConversationItemList
from openai.types.responses import ResponseItemList

from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel
from tests import models
from tests.gateway.bodies import ASK, RESPONSES, events
from tests.gateway.test_responses_items import call, function
from tests.kvstore.users import valkey_server
from tests.scripted import ScriptedWorker
from tests.servers import PATIENCE, Gateway, Server, children_of

CONTEXT = 2048


class Model:
    """A scripted worker, and gateways to it."""

    def __init__(self, folder):
        self.folder, self.worker = folder, ScriptedWorker(models.VOCAB, CONTEXT)
        self.tokenizer = TextModel(ModelFiles(str(folder))).tokenizer
        self.flags = "--worker", self.worker.address, "--served-model-name=m"

    def gateway(self, *flags):
        return Gateway(self.folder, *self.flags, *flags)

    def says(self, text):
        self.worker.script = [*self.tokenizer.encode(text), models.EOS]

    @property
    def prompt(self):
        return self.tokenizer.decode(self.worker.requests[-1].prompt.tolist())


@pytest.fixture(scope="module")
def model(tiny):
    return Model(tiny())


@pytest.fixture(scope="module")
def team(model):
    """Two keys that share a prefix cache, on two processes."""
    flags = "--api-server-count=2", "--share-prefix-cache", "--api-key", "ann", "bob"
    with model.gateway(*flags) as gateway:
        yield gateway.ready()
        assert "Traceback" not in gateway.log


def client(gateway, key="ann"):
    """Each request has a connection of its own, and so reaches either process."""
    return gateway.client().with_options(api_key=key, default_headers={"connection": "close"})


@pytest.fixture
def api(team, model):
    model.says("So.")
    return client(team)


def said(items):
    return [item.content[0].text for item in items]


def test_a_chain_gives_the_prompt_of_the_whole_history(api, model):
    tools = [function("light")]
    model.says("Looking.\n" + call("light", room="hall"))
    first = api.responses.create(model="m", input="Light it.", instructions="Old.", tools=tools)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Lit."}
    body = {"model": "m", "instructions": "New.", "tools": tools}
    whole = [{"role": "user", "content": "Light it."}, *first.output, result]
    api.responses.create(input=whole, store=False, **body)
    expected, body = model.prompt, body | {"input": [result], "previous_response_id": first.id}
    second = api.responses.create(**body)
    assert (model.prompt, second.previous_response_id) == (expected, first.id)
    assert api.responses.input_tokens.count(**body).input_tokens == second.usage.input_tokens
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    (asked,) = api.responses.input_items.list(first.id)
    body |= {"input": [{"id": asked.id}, *references, result], "previous_response_id": None}
    api.responses.create(**body)
    assert model.prompt == expected
    listed = api.responses.input_items.list(second.id, order="asc", limit=3)
    ResponseItemList.model_validate(listed.to_dict())
    kinds = ["message", "message", "function_call", "function_call_output"]
    assert (listed.has_more, [item.type for item in listed]) == (True, kinds)


def test_a_response_is_there_for_every_process_once_its_stream_has_ended(api, team):
    previous = None
    for _ in range(12):
        for event in api.responses.create(
            model="m", input="Hi", previous_response_id=previous, stream=True
        ):
            if event.type == "response.completed":
                previous = event.response.id
                assert api.responses.retrieve(previous) == event.response
    assert len(list(api.responses.input_items.list(previous))) == 23


def test_what_is_deleted_or_not_stored_is_not_found(api):
    first = api.responses.create(model="m", input="Hi")
    second = api.responses.create(model="m", input="Hi", previous_response_id=first.id)
    unstored = api.responses.create(
        model="m", input="Hi", previous_response_id=first.id, store=False
    )
    assert (first.store, unstored.store) == (True, False)
    api.responses.delete(first.id)
    for name in (first.id, unstored.id):
        with pytest.raises(openai.NotFoundError, match=name):
            api.responses.retrieve(name)
    with pytest.raises(openai.NotFoundError, match=f"follows .?'{first.id}") as caught:
        api.responses.create(model="m", input="Hi", previous_response_id=second.id, stream=True)
    assert caught.value.code == "previous_response_not_found"
    assert api.responses.retrieve(second.id) == second


def test_a_conversation_grows_with_each_response_and_can_be_edited(api, model):
    name = api.conversations.create(items=ASK, metadata={"a": "b"}).id
    first = api.responses.create(model="m", conversation=name)
    added = api.conversations.items.create(name, items=[{"role": "user", "content": "Odd"}])
    ConversationItemList.model_validate(added.to_dict())
    api.responses.create(model="m", conversation={"id": name}, input="More", store=False)
    assert first.conversation.id == name
    assert (
        model.prompt == "<user>Hi<eos><assistant>So.<eos><user>Odd<eos><user>More<eos><assistant>"
    )
    assert api.conversations.items.retrieve(added.first_id, conversation_id=name) == added.data[0]
    api.conversations.items.delete(added.first_id, conversation_id=name)
    newest_first = list(api.conversations.items.list(name, limit=1))
    assert said(newest_first) == ["So.", "More", "So.", "Hi"]
    assert newest_first[2].id == first.output[0].id
    api.responses.create(
        model="m", previous_response_id=first.id, input=[{"id": newest_first[1].id}]
    )
    assert model.prompt == "<user>Hi<eos><assistant>So.<eos><user>More<eos><assistant>"
    api.conversations.update(name, metadata={"c": "d"})
    assert api.conversations.retrieve(name).metadata == {"c": "d"}
    assert api.conversations.delete(name).deleted
    for link in ({"conversation": name}, {"previous_response_id": first.id}):
        with pytest.raises(openai.NotFoundError, match=name):
            api.responses.create(model="m", input="Hi", **link)


def test_an_item_that_would_spoil_a_conversation_is_refused(api):
    name = api.conversations.create().id
    with pytest.raises(openai.BadRequestError, match=r"items\[1\]\.type"):
        api.conversations.items.create(name, items=[*ASK, {"type": "telegram"}])
    assert not api.conversations.items.list(name).data
    twins = api.conversations.items.create(name, items=[ASK[0] | {"id": "mine"}] * 2)
    assert twins.first_id == "mine" != twins.last_id


def test_another_keys_id_is_like_one_that_never_was(api, team):
    def replies(key, conversation, response, item):
        at, one = f"/v1/conversations/{conversation}", f"{RESPONSES}/{response}"
        links = [{"previous_response_id": response}, {"conversation": conversation}]
        links += [{"input": [{"type": "item_reference", "id": item}]}]
        routes = RESPONSES, f"{RESPONSES}/input_tokens", f"{RESPONSES}/compact"
        for method, path, body in [
            *(("post", route, {"input": "Hi"} | link) for route in routes for link in links),
            *(("get", path, None) for path in (one, f"{one}/input_items", at, f"{at}/items")),
            ("get", f"{at}/items/{item}", None),
            ("post", at, {"metadata": {}}),
            ("post", f"{at}/items", {"items": ASK}),
            ("post", "/v1/conversations", {"items": [{"id": item}]}),
            *(("delete", path, None) for path in (f"{at}/items/{item}", at, one)),
        ]:
            send = getattr(client(team, key), method)
            try:
                yield bool(send(path[3:], cast_to=object, **({"body": body} if body else {})))
            except openai.NotFoundError as error:
                yield error.response.text

    conversation = api.conversations.create().id
    response = api.responses.create(model="m", input="Hi", conversation=conversation)
    ids = conversation, response.id, response.output[0].id
    strangers = list(replies("bob", *ids))
    assert set(replies("ann", *ids)) == {True}
    assert strangers == list(replies("ann", *ids))  # now that she has deleted them
    assert True not in strangers


LONG = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Old question. " * 30},
    {"role": "assistant", "content": "Old answer."},
    {"role": "user", "content": "New question."},
    {"role": "assistant", "content": "New answer."},
]


def test_compaction_replaces_the_history_with_the_models_summary(api, model):
    first = api.responses.create(model="m", input=LONG, tools=[function("light")])
    before = model.prompt.removesuffix("<assistant>")
    model.says("They asked twice.")
    compacted = api.responses.compact(
        model="m", previous_response_id=first.id, tools=[function("light")]
    )
    assert model.prompt.startswith(before)
    assert "Write a summary" in model.prompt.removeprefix(before)
    assert compacted.usage.output_tokens == len("They asked twice.") + 1
    assert said(compacted.output[:-1]) == ["Be brief.", "New question."]
    items = [item.to_dict(warnings=False) for item in compacted.output]
    api.responses.delete(first.id)
    for link in {"input": items + ASK}, {"input": ASK, "previous_response_id": compacted.id}:
        api.responses.create(model="m", **link)
        assert ("They asked twice." in model.prompt, "Old" in model.prompt) == (True, False)


def test_a_trigger_compacts_in_a_stream(api, model):
    model.says("They asked twice.")
    with api.responses.stream(model="m", input=[*LONG, {"type": "compaction_trigger"}]) as stream:
        response = stream.get_final_response()
    (item,) = response.output
    api.responses.create(model="m", input=[LONG[0], item.to_dict(), *ASK], store=False)
    expected = model.prompt
    api.responses.create(model="m", input=ASK, previous_response_id=response.id)
    assert (model.prompt, "They asked twice." in expected) == (expected, True)


def test_a_compaction_that_would_lose_the_conversation_is_an_error(api, model):
    with pytest.raises(openai.BadRequestError, match="a summary needs 256") as caught:
        api.responses.compact(
            model="m", input="a" * (CONTEXT - 450), extra_body={"truncation": "auto"}
        )
    assert caught.value.code == "context_length_exceeded"
    model.says(" ")
    with pytest.raises(openai.InternalServerError, match="no summary"):
        api.responses.compact(model="m", input=LONG)


def test_the_default_store_is_in_no_file(api, team):
    api.responses.create(model="m", input="hush" * 100)
    for process in (team.process, *children_of(team.process)):
        for file in process.open_files():
            assert b"hush" not in Path(f"/proc/{process.pid}/fd/{file.fd}").read_bytes()


def test_sqlite_outlives_a_killed_gateway(model, tmp_path):
    flags = f"--response-store=sqlite:{tmp_path}/a.db", "--response-store-size=1MiB"
    model.says("So.")
    with model.gateway(*flags) as gateway:
        first = client(gateway.ready()).responses.create(model="m", input="First")
    with model.gateway(*flags, "--api-server-count=2") as gateway:
        api = client(gateway.ready())
        assert [api.responses.retrieve(first.id) for _ in range(6)] == [first] * 6
        with pytest.raises(openai.BadRequestError, match="--response-store-size"):
            api.responses.create(model="m", input="a" * 2**20, truncation="auto")
        api.responses.create(model="m", input="Second", previous_response_id=first.id)
        assert "First" in model.prompt


def test_gateways_share_valkey_and_say_when_it_fails(model):
    model.says("So.")
    with (
        valkey_server() as (server, url),
        valkey.Valkey.from_url(url) as direct,
        model.gateway("--response-store", url) as one,
        model.gateway("--response-store", url) as other,
    ):
        first = client(one.ready()).responses.create(model="m", input="First")
        api, link = client(other.ready()), {"model": "m", "previous_response_id": first.id}
        api.responses.create(input="Second", **link)
        assert "First" in model.prompt
        (name,) = direct.keys(f"*{first.id}")
        part = direct.lindex(name, 1)
        for changed, cause in [
            (part.replace(b"First", b"Fyrst"), "it is damaged"),
            (b"\2" + part[1:], "version 2, and this gateway reads only 1"),
        ]:
            direct.lset(name, 1, changed)
            with pytest.raises(openai.InternalServerError, match=cause):
                api.responses.create(input="Second", **link)
        server.kill()
        server.wait()
        for body in link, {"model": "m"}:
            with pytest.raises(openai.InternalServerError, match="response store has failed"):
                api.responses.create(input="Hi", **body)
        sent = events(other, RESPONSES, {"input": "Hi"})
        assert [event["type"] for event in sent[-2:]] == ["error", "response.failed"]
        assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
        assert api.responses.create(model="m", input="Hi", store=False).output_text == "So."
        assert "Traceback" not in other.log


def test_with_no_store_what_needs_one_is_refused(model):
    model.says("So.")
    with model.gateway("--response-store=none") as gateway:
        api = client(gateway.ready())
        first = api.responses.create(model="m", input="Hi")
        assert first.store is False
        with pytest.raises(openai.BadRequestError, match="Nothing is stored here"):
            api.responses.retrieve(first.id)
        with pytest.raises(openai.BadRequestError, match="Nothing is stored here"):
            api.responses.create(model="m", input="Hi", previous_response_id=first.id)


def test_a_batch_stores_nothing_and_refuses_what_is_stored(model, tmp_path):
    model.says("So.")
    bodies = {"plain": {"input": "Hi"}, "linked": {"input": "Hi", "previous_response_id": "resp_1"}}
    lines = [{"custom_id": name, "url": RESPONSES, "body": body} for name, body in bodies.items()]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    with Server("llm_gateway", "batch", model.folder, *model.flags, *files) as batch:
        assert batch.process.wait(PATIENCE) == 0
    rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    replies = {row["custom_id"]: row["response"]["body"] for row in rows}
    assert (replies["plain"]["status"], replies["plain"]["store"]) == ("completed", False)
    assert "Nothing is stored here" in replies["linked"]["error"]["message"]
