"""A schema is enforced in every spelling. What is left is refused if strict, and named if not."""

import json
from contextlib import closing

import pytest

from tests.gateway.bodies import ASK, CHAT

HEADER = "x-unenforced-keywords"
ROOM = {"type": "object", "properties": {"room": {"enum": ["hall"]}}, "required": ["room"]}
TWICE = {"type": "string", "pattern": r"(.)\1", "maxLength": 0}
PARTLY = ROOM | {"properties": {"a\r\né": TWICE} | ROOM["properties"]}
PLACE = "#/properties/a%0D%0A%C3%A9/pattern"


def chat(**fields):
    return CHAT, {"messages": ASK, "max_tokens": 200, "seed": 0} | fields


def requests(strict):
    """In each dialect, with the name of the tool that has the schema."""
    format = {"name": "r", "schema": PARTLY, "strict": strict}
    tool = {"name": "f", "parameters": PARTLY, "strict": strict}
    tools = {"input": "Hi", "tools": [tool | {"type": "function"}], "tool_choice": "required"}
    theirs = {"tools": [{"name": "f", "input_schema": PARTLY, "strict": strict}]}
    return [
        ("", *chat(response_format={"type": "json_schema", "json_schema": format})),
        ("f", *chat(tools=[{"function": tool}], tool_choice="required")),
        (
            "",
            "/v1/responses",
            {"input": "Hi", "text": {"format": format | {"type": "json_schema"}}},
        ),
        ("f", "/v1/responses", tools),
        ("f", "/v1/messages", chat(**theirs, tool_choice={"type": "any"})[1]),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_what_a_schema_that_is_not_strict_loses_is_in_a_header_and_the_log(small, stream):
    for name, route, body in requests(False):
        start = len(small.log)
        with closing(small.send(route, body | {"stream": stream, "max_output_tokens": 9})) as sent:
            reply = sent.getresponse()
            assert (reply.status, reply.headers[HEADER]) == (200, name + PLACE)
            reply.read()
        assert name + PLACE in small.log[start:]


def test_a_strict_one_is_refused_with_its_place(small):
    always_strict = [
        chat(structured_outputs={"json": PARTLY}),
        chat(json_schema=PARTLY),
        (
            "/v1/messages",
            chat(output_config={"format": {"type": "json_schema", "schema": PARTLY}})[1],
        ),
    ]
    for *_, route, body in requests(True) + always_strict:
        status, reply = small.call(route, body)
        assert status == 400
        assert "#/properties/a\r\né, pattern: a backreference" in reply["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": ROOM},
        {"json_schema": json.dumps(ROOM)},
        {"json_schema": ROOM, "response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_object", "schema": ROOM}},
        {"response_format": {"type": "json_schema", "schema": json.dumps(ROOM)}},
        {"response_format": {"type": "json_object", "json_schema": ROOM}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": ROOM}}},
        {"response_format": {"type": "json_schema", "json_schema": ROOM}},
        {"response_format": {"type": "json", "value": ROOM}},
        {"regex": '\\{"room":"hall"\\}'},
        {"ebnf": r'root ::= "{\"room\":\"hall\"}"'},
    ],
)
def test_other_servers_spellings_are_enforced(small, fields):
    with closing(small.send(*chat(**fields))) as sent:
        reply = sent.getresponse()
        assert HEADER not in reply.headers
        assert json.loads(json.load(reply)["choices"][0]["message"]["content"]) == {"room": "hall"}


def test_extra_properties_come_only_when_they_are_asked_for(small):
    comma = small.call("/tokenize", {"prompt": ",", "add_special_tokens": False})[1]["tokens"][0]

    def text(**options):
        given = {"json": ROOM, "disable_any_whitespace": True} | options
        _, reply = small.call(
            *chat(structured_outputs=given, logit_bias={comma: 100}, max_tokens=30)
        )
        return reply["choices"][0]["message"]["content"]

    assert "," not in text() + text(disable_additional_properties=True)
    assert "," in text(disable_additional_properties=False)
