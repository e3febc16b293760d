"""Constraints and forced calls on real models, with the openai SDK."""

import json
import re
from typing import Annotated, Literal

import openai
import pydantic
import pytest
import transformers

from llm_text.replies.tools import CALL_FORMATS
from tests.models import SMOL
from tests.servers import Gateway

ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Weather(pydantic.BaseModel):
    city: Annotated[str, pydantic.Field(max_length=12)]
    unit: Literal["c", "f"]


class Nothing(pydantic.BaseModel):
    pass


TOOLS = [openai.pydantic_function_tool(model) for model in (Weather, Nothing)]


def test_parse_in_chat_and_in_responses(gateway):
    client, options = gateway.client(), {"model": SMOL, "temperature": 0}
    chat = client.chat.completions.parse(messages=ASK, response_format=Weather, **options)
    response = client.responses.parse(input=ASK, text_format=Weather, **options)
    assert chat.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed.city == "Oslo"


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"guided_choice": ["hot", "cold"]}, "hot|cold"),
        ({"guided_regex": r"\d{2} C"}, r"\d\d C"),
        ({"guided_grammar": 'root ::= "x" [0-3]'}, "x[0-3]"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"structured_outputs": {"regex": "é+;"}, "logit_bias": {"43": 9}}, "é+;"),
    ],
)
def test_vllms_fields_on_completions(gateway, extra, pattern):
    reply = gateway.client().completions.create(
        model=SMOL, prompt="It is", seed=1, extra_body=extra
    )
    assert re.fullmatch(pattern, reply.choices[0].text)


def test_a_named_tool_is_called_on_a_model_that_knows_no_tools(gateway):
    choice = {"type": "function", "function": {"name": "Weather"}}
    options = {"model": SMOL, "messages": ASK, "tools": TOOLS, "tool_choice": choice, "seed": 0}
    with gateway.client().chat.completions.stream(**options) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert (choice.finish_reason, choice.message.content or None) == ("stop", None)


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_required_calls_in_each_format_after_reasoning(edited, name):
    """The marker is a special token, as it is in the real models, and the bias makes it chosen."""
    folder, marker = edited(), CALL_FORMATS[name].markers[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([marker, "</think>"], special_tokens=True)
    tokenizer.chat_template += "<think>"
    tokenizer.save_pretrained(folder)
    bias = {257: 9, 258: 3} if name != "llama3_json" else {258: 3}
    with Gateway(folder, "--tool-call-parser", name, "--reasoning-parser=qwen3") as gateway:
        reply = (
            gateway.ready()
            .client()
            .chat.completions.create(
                model=gateway.model,
                messages=ASK,
                tools=[
                    {
                        "type": "function",
                        "function": {"name": "f", "parameters": Weather.model_json_schema()},
                    }
                ],
                tool_choice="required",
                n=24,
                seed=0,
                logit_bias=bias,
                extra_body={"return_token_ids": True},
            )
        )
    done = [choice for choice in reply.choices if choice.finish_reason != "length"]
    assert {choice.finish_reason for choice in done} == {"tool_calls"}
    assert not any(choice.message.content for choice in done)
    assert any(getattr(choice.message, "reasoning", None) for choice in done)
    assert max(len(choice.message.tool_calls) for choice in done) > 1
    assert name == "llama3_json" or 257 in done[0].token_ids[done[0].token_ids.index(258) :]
    for call in (call for choice in done for call in choice.message.tool_calls):
        Weather(**json.loads(call.function.arguments))


def test_a_strict_tool_is_enforced_once_the_model_chooses_to_call(edited):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := edited())
    tokenizer.add_tokens(["<|tool_call|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    options = {"n": 32, "seed": 0, "max_tokens": 300, "logit_bias": {256: 3, 257: 3}}
    with Gateway(folder, "--tool-call-parser=granite") as gateway:
        create = gateway.ready().client().chat.completions.create
        reply = create(model=gateway.model, messages=ASK, tools=TOOLS[:1], **options)
    assert {"stop", "tool_calls"} <= {choice.finish_reason for choice in reply.choices}
    for choice in reply.choices:
        for call in choice.message.tool_calls if choice.finish_reason == "tool_calls" else ():
            Weather(**json.loads(call.function.arguments))


def test_a_constraint_with_no_way_on_is_an_error(gateway):
    body = {"prompt": "a", "guided_regex": "a", "allowed_token_ids": [500]}
    status, reply = gateway.call("/v1/completions", body)
    assert (status, "allow no next token" in reply["error"]["message"]) == (500, True)
