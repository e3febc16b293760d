"""Each dialect through its real SDK. A scripted worker says what a capable model would."""

import anthropic
import openai
import openapi_spec_validator
import pydantic
import pytest
import transformers
from openai.types.responses import Response

from tests.models import SMOL
from tests.servers import wait_for

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>\n'
REPLY = "<think>Two places.</think>Looking.\n" + CALL % "Oslo" + CALL % "Tromsø"
ARGUMENTS = ['{"city": "Oslo"}', '{"city": "Tromsø"}']
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ASK = [{"role": "user", "content": "Weather?"}]


def claude(gateway):
    return anthropic.Anthropic(base_url=f"http://{gateway.address}", api_key="-", max_retries=0)


def assert_the_loop_reached_the_prompt(gateway):
    prompt = gateway.prompt()
    assert "Looking.\n" + (CALL % "Oslo" + CALL % "Tromsø").strip() in prompt
    assert (
        prompt.index('"weather"')
        < prompt.index("Be brief.")
        < prompt.index("4 C")
        < prompt.index("-2 C")
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_in_chat(scripted, streamed):
    gateway = scripted(REPLY)
    api, history = (
        gateway.client().chat.completions,
        [{"role": "developer", "content": "Be brief."}, *ASK],
    )
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    options = {"model": gateway.model, "tools": tools}
    if streamed:
        with api.stream(messages=history, **options) as stream:
            (choice,) = stream.get_final_completion().choices
    else:
        (choice,) = api.create(messages=history, **options).choices
    message = choice.message
    assert (choice.finish_reason, message.content, message.reasoning) == (
        "tool_calls",
        "Looking.",
        "Two places.",
    )
    assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
        ("weather", a) for a in ARGUMENTS
    ]
    assert len({call.id for call in message.tool_calls}) == 2
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["4 C", "-2 C"], strict=True)
    ]
    api.create(messages=[*history, message.model_dump(), *results], **options)
    assert_the_loop_reached_the_prompt(gateway)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_in_responses(scripted, streamed):
    gateway = scripted(REPLY)
    api, tools = (
        gateway.client().responses,
        [{"type": "function", "name": "weather", "parameters": SCHEMA}],
    )
    options = {"model": gateway.model, "tools": tools, "instructions": "Be brief."}
    if streamed:
        with api.stream(input="Weather?", **options) as stream:
            events, response = list(stream), stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(e.delta for e in events if "arguments.delta" in e.type) == "".join(ARGUMENTS)
    else:
        response = api.create(input="Weather?", **options)
        Response.model_validate(response.to_dict())
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("Two places.", "Looking.")
    assert [call.arguments for call in calls] == ARGUMENTS
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["4 C", "-2 C"], strict=True)
    ]
    api.create(input=[*ASK, *response.output, *results], **options)
    assert_the_loop_reached_the_prompt(gateway)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_in_messages(scripted, streamed):
    gateway = scripted(REPLY)
    api, system = (
        claude(gateway).messages,
        [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    )
    options = {
        "model": gateway.model,
        "system": system,
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    }
    if streamed:
        with api.stream(messages=ASK, max_tokens=500, **options) as stream:
            message = stream.get_final_message()
    else:
        message = api.create(messages=ASK, max_tokens=500, **options)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == (
        "Two places.",
        "Looking.",
        "tool_use",
    )
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Tromsø"}]
    assert api.count_tokens(messages=ASK, **options).input_tokens == message.usage.input_tokens
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": text}]}
        for call, text in zip(calls, ["4 C", "-2 C"], strict=True)
    ]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [*results, {"type": "text", "text": "Coat?"}]},
    ]
    api.create(messages=ASK + turns, max_tokens=9, **options)
    assert_the_loop_reached_the_prompt(gateway)
    assert gateway.prompt().endswith("<user>Coat?<eos><assistant>")


def test_a_final_assistant_message_is_continued(scripted):
    gateway, begun = scripted(" rye. More"), [*ASK, {"role": "assistant", "content": "I pick"}]
    message = claude(gateway).messages.create(
        model=gateway.model, messages=begun, max_tokens=20, stop_sequences=["."]
    )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        " rye",
        "stop_sequence",
        ".",
    )
    assert gateway.prompt().endswith("<assistant>I pick")
    body = {
        "messages": begun,
        "continue_final_message": True,
        "add_generation_prompt": False,
        "echo": True,
    }
    assert (
        gateway.call("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]
        == "I pick rye. More"
    )


def test_a_limit_is_reported_in_each_dialect(scripted):
    gateway = scripted("Too long")
    *_, last = gateway.client().responses.create(
        model=gateway.model, input="Hi", max_output_tokens=3, stream=True
    )
    assert (last.type, last.response.output_text) == ("response.incomplete", "Too")
    assert (
        claude(gateway).messages.create(model=gateway.model, messages=ASK, max_tokens=3).stop_reason
        == "max_tokens"
    )


def test_a_failure_in_mid_stream_raises_in_each_dialect(scripted):
    gateway = scripted("Half", fails=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(gateway.client().responses.create(model=gateway.model, input="Hi", stream=True))
    with pytest.raises(anthropic.APIError, match="not finite"):
        list(
            claude(gateway).messages.create(
                model=gateway.model, messages=ASK, max_tokens=9, stream=True
            )
        )


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("responses", {"input": "a", "previous_response_id": 1}, "previous_response_id"),
        ("responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools"),
        ("responses", {"input": [{"type": "item_reference"}]}, "input"),
        ("responses", {"input": "a" * 9000}, "input"),
        ("responses", {"input": "a", "max_output_tokens": -1}, "max_output_tokens"),
        (
            "responses",
            {"input": "a", "text": {"format": {"type": "json_schema", "schema": 1}}},
            "text",
        ),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages"),
        ("messages", {"messages": ASK, "stop_sequences": [""]}, "stop_sequences"),
        (
            "messages",
            {"messages": ASK, "tool_choice": {"type": "tool", "name": "x"}},
            "tool_choice",
        ),
        ("messages/count_tokens", {}, "messages"),
    ],
)
def test_errors_use_the_dialects_own_names(scripted, route, body, field):
    status, reply = scripted("").call(f"/v1/{route}", body)
    assert (status, reply["type"], reply["error"]["param"]) == (400, "error", field)


class City(pydantic.BaseModel):
    name: str


def test_anthropics_parse_and_forced_tools_on_a_real_model(gateway):
    api, ask = (
        claude(gateway).messages,
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    options = {"model": SMOL, "messages": ask, "max_tokens": 80, "extra_body": {"temperature": 0}}
    assert isinstance(api.parse(output_format=City, **options).parsed_output, City)
    tools = [{"name": "city", "input_schema": City.model_json_schema()}]
    (call,) = api.create(
        tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True}, **options
    ).content
    assert call.input.keys() == {"name"}


def test_tokenizing(gateway):
    theirs = transformers.AutoTokenizer.from_pretrained(SMOL)
    _, reply = gateway.call("/tokenize", {"prompt": "A test 世", "return_token_strs": True})
    assert (reply["tokens"], reply["token_strs"]) == (
        theirs.encode("A test 世"),
        theirs.tokenize("A test 世"),
    )
    assert gateway.call("/detokenize", {"tokens": reply["tokens"]}) == (
        200,
        {"prompt": "A test 世"},
    )
    assert gateway.call("/detokenize", {"tokens": [10**6]})[0] == 400
    chat = theirs.apply_chat_template(ASK, add_generation_prompt=True)["input_ids"]
    assert gateway.call("/tokenize", {"messages": ASK})[1]["tokens"] == chat
    _, info = gateway.call("/tokenizer_info")
    assert (info["eos_token"], info["chat_template"]) == (theirs.eos_token, theirs.chat_template)


def test_resetting_the_prefix_cache(gateway, worker):
    def cached():
        _, reply = gateway.call("/v1/completions", {"prompt": [777] * 40, "max_tokens": 1})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached(), cached()) == (0, 32)
    assert gateway.call("/reset_prefix_cache", b"")[0] == 200
    assert cached() == 0
    worker.stats_when_idle()


def test_the_openapi_document(gateway):
    _, document = gateway.call("/openapi.json")
    openapi_spec_validator.validate(document)
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    schema = body["application/json"]["schema"]
    assert (schema["required"], schema["properties"]["temperature"]["maximum"]) == (["messages"], 2)
    assert gateway.call("/version")[1]["version"] == document["info"]["version"]


def test_a_client_that_reads_late_gets_every_event(scripted):
    gateway, body = (
        scripted("x" * 500),
        {"prompt": "a", "n": 128, "max_tokens": 600, "stream": True},
    )
    late = gateway.send("/v1/completions", body)  # far more than the sockets hold
    wait_for(lambda: gateway.requests)
    assert gateway.call("/v1/completions", {"prompt": "a"})[0] == 200  # its tokens come after
    content = late.getresponse().read()
    assert (content.count(b'"text":"x"'), content.endswith(b"[DONE]\n\n")) == (128 * 500, True)
