"""Constraints and forced calls on real models, with the openai SDK."""

import json
import re
import shutil
from typing import Annotated, Literal

import openai
import pydantic
import pytest

from llm_text.tool_parsers.registry import load_tool_parser
from tests.models import EOS, SMOL, TEMPLATE, save_tokenizer
from tests.servers import Gateway, Worker

ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]


class Weather(pydantic.BaseModel):
    city: Annotated[str, pydantic.Field(max_length=12)]
    unit: Literal["c", "f"]


class Nothing(pydantic.BaseModel):
    pass


TOOLS = [openai.pydantic_function_tool(model) for model in (Weather, Nothing)]


def test_the_log_warns_that_a_template_without_calls_gets_the_plainest_format(gateway):
    warning = gateway.event("the format of tool calls is not certain")
    assert (warning["level"], warning["format"]) == ("warning", "hermes")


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


NAMES = ["hermes", "llama3_json", "mistral", "granite", "lfm2"]
MARKS = ["</think>", *(load_tool_parser(name).start_markers[0] for name in NAMES)]
IDS = {mark: EOS + 1 + i for i, mark in enumerate(MARKS)}


@pytest.fixture(scope="module")
def marked(tiny, tmp_path_factory):
    """Gateways to one worker, whose model has the markers as special tokens, as real ones do."""
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("marked") / "model")
    save_tokenizer(folder, marks=MARKS)
    with Worker(folder) as worker:
        yield lambda *flags: Gateway(folder, "--worker", worker.address, *flags)


@pytest.mark.parametrize("name", NAMES)
def test_required_calls_in_each_format_after_reasoning(marked, name):
    """The bias makes the model choose the marker's own token."""
    marker, end = IDS[load_tool_parser(name).start_markers[0]], IDS["</think>"]
    bias = {marker: 9, end: 3} if name != "llama3_json" else {end: 3}
    flags = "--reasoning-parser=qwen3", "--chat-template", TEMPLATE + "<think>"
    with marked("--tool-call-parser", name, *flags) as gateway:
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
    assert name == "llama3_json" or marker in done[0].token_ids[done[0].token_ids.index(end) :]
    for call in (call for choice in done for call in choice.message.tool_calls):
        Weather(**json.loads(call.function.arguments))


def test_a_strict_tool_is_enforced_once_the_model_chooses_to_call(marked):
    options = {"n": 32, "seed": 0, "max_tokens": 300}
    options["logit_bias"] = {EOS: 3, IDS["<|tool_call|>"]: 3}
    with marked("--tool-call-parser=granite") as gateway:
        create = gateway.ready().client().chat.completions.create
        reply = create(model=gateway.model, messages=ASK, tools=TOOLS[:1], **options)
    assert {"stop", "tool_calls"} <= {choice.finish_reason for choice in reply.choices}
    for choice in reply.choices:
        for call in choice.message.tool_calls if choice.finish_reason == "tool_calls" else ():
            Weather(**json.loads(call.function.arguments))
