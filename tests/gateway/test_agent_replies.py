"""What agents and editors get back, through their SDKs: custom calls, prefill, echo and limits."""

import asyncio
import os

import pytest

from llm_client import AsyncClient
from llm_engine import SamplingParams
from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel
from tests.gateway.bodies import ASK, CHAT, COMPLETIONS, MESSAGES, RESPONSES, events
from tests.gateway.test_dialects import claude
from tests.gateway.test_message_kinds import BILLING, OPEN, TEMPLATE, prompt
from tests.models import SMOL

PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edits."}}
EDIT = 'a "b"\n世'
THOUGHT = "<think>Hm, 世.</think>Yes."


def over_grpc(gateway, **options):
    async def run():
        async with AsyncClient(gateway.grpc_address) as client:
            return await client.chat(ASK, **options)

    return asyncio.run(run())


def message(gateway, streamed, **options):
    api, options = claude(gateway).messages, {"model": gateway.model, "messages": ASK} | options
    if not streamed:
        return api.create(**options)
    with api.stream(**options) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_custom_tool_is_called_with_free_text_in_chat(scripted, streamed):
    written = (
        '<tool_call>\n{"name": "patch", "arguments": {"input": "a \\"b\\"\\n世"}}\n</tool_call>'
    )
    gateway = scripted(written)
    api, options = gateway.client().chat.completions, {"model": gateway.model, "tools": [PATCH]}
    if streamed:
        chunks = api.create(messages=ASK, stream=True, **options)
        deltas = [d.to_dict() for c in chunks for d in c.choices[0].delta.tool_calls or ()]
        call = deltas[0]
        call["custom"]["input"] = "".join(delta["custom"]["input"] for delta in deltas)
    else:
        call = api.create(messages=ASK, **options).choices[0].message.tool_calls[0].to_dict()
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": EDIT})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Done."}
    api.create(messages=[*ASK, {"role": "assistant", "tool_calls": [call]}, result], **options)
    assert written in gateway.prompt()


@pytest.mark.parametrize("streamed", [False, True])
def test_omitted_thinking_is_not_shown_but_comes_back_in_its_signature(scripted, tiny, streamed):
    thinking = {"type": "adaptive", "display": "omitted"}
    reply = message(scripted(THOUGHT), streamed, max_tokens=99, thinking=thinking)
    assert (reply.content[0].thinking, reply.content[1].text) == ("", "Yes.")
    history = [*ASK, {"role": "assistant", "content": reply.to_dict()["content"]}, *ASK]
    text = TextModel(ModelFiles(str(tiny())), TEMPLATE)
    assert "(Hm, 世.)Yes." in prompt(text, MESSAGES, messages=history)
    shown = message(scripted(THOUGHT), streamed, max_tokens=99).content[0]
    assert (shown.thinking, bool(shown.signature)) == ("Hm, 世.", True)


def test_reasoning_is_excluded_as_openrouter_asks(scripted):
    _, reply = scripted(THOUGHT).call(CHAT, {"messages": ASK, "reasoning": {"exclude": True}})
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Yes."}


def test_a_thinking_budget_reaches_the_worker_over_grpc(scripted):
    gateway = scripted(THOUGHT)
    over_grpc(gateway, thinking_token_budget=77)
    assert '"tokens":77' in gateway.requests[-1].grammar


@pytest.mark.parametrize("tools", [[], [OPEN]])
@pytest.mark.parametrize(
    ("begun", "rest", "blocks"),
    [
        ("I pick", " rye.", [" rye."]),
        ("Tags:", " <think>a</think>", [" <think>a</think>"]),
        ("<think>So", "on.</think>Rye.", ["on.", "Rye."]),
    ],
)
def test_a_prefill_is_continued_in_the_part_that_it_ends_in(scripted, tools, begun, rest, blocks):
    history = [*ASK, {"role": "assistant", "content": [{"type": "text", "text": begun}]}]
    gateway = scripted(rest)
    reply = message(gateway, False, messages=history, max_tokens=99, tools=tools)
    assert [getattr(block, block.type) for block in reply.content] == blocks
    assert gateway.prompt().endswith(f"<assistant>{begun}")


def test_echo_repeats_a_prefill_of_parts_once_in_each_choice(scripted):
    parts = [{"type": "text", "text": text} for text in ("Well.", "I pick")]
    body = {"messages": [*ASK, {"role": "assistant", "content": parts}], "n": 2}
    texts = ["", ""]
    for event in events(
        scripted(" rye"), CHAT, body | {"continue_final_message": True, "echo": True}
    ):
        texts[event["choices"][0]["index"]] += event["choices"][0]["delta"]["content"]
    assert texts == ["Well.\nI pick rye"] * 2


def test_a_final_call_is_never_dropped_to_continue_its_text(scripted):
    call = {"id": "c", "function": {"name": "open", "arguments": "{}"}}
    body = {"messages": [*ASK, {"role": "assistant", "content": "So", "tool_calls": [call]}]}
    status, reply = (gateway := scripted("a")).call(CHAT, body | {"continue_final_message": True})
    assert (status, reply["error"]["param"]) == (400, "continue_final_message")
    block = {"type": "tool_use", "id": "c", "name": "open", "input": {}}
    message(
        gateway, False, messages=[*ASK, {"role": "assistant", "content": [block]}], max_tokens=9
    )
    assert gateway.prompt().endswith("</tool_call><eos><assistant>")


def test_a_stop_string_that_is_a_special_token_stops_in_each_dialect(scripted):
    gateway, stop = scripted("a<eos>b"), {"stop": ["<eos>"]}
    reply = message(gateway, True, max_tokens=9, stop_sequences=["<eos>"])
    assert (reply.content[0].text, reply.stop_sequence) == ("a", "<eos>")
    assert gateway.call(COMPLETIONS, {"prompt": "x"} | stop)[1]["choices"][0]["text"] == "a"
    assert gateway.call(CHAT, {"messages": ASK} | stop)[1]["choices"][0]["stop_reason"] == "<eos>"
    _, response = gateway.call(RESPONSES, {"input": "x"} | stop)
    assert response["output"][0]["content"][0]["text"] == over_grpc(gateway, **stop).text == "a"


def test_echo_joins_a_character_that_a_prompt_of_ids_ends_within(scripted_pair, scripted):
    _, worker, text = scripted_pair
    gateway, ids = scripted(""), text.tokenizer.encode("a世b")
    worker.script[:0] = ids[3:]
    _, reply = gateway.call(COMPLETIONS, {"prompt": ids[:3], "echo": True})
    assert reply["choices"][0]["text"] == "a世b"


def test_a_token_that_is_part_of_a_character_is_named_by_its_bytes(small):
    options = {"guided_choice": ["é"], "max_tokens": 2}
    body = {"prompt": "\\世", "echo": True, "logprobs": 3} | options
    scores = small.call(COMPLETIONS, body)[1]["choices"][0]["logprobs"]
    assert scores["tokens"] == ["\\", *(f"bytes:\\x{byte:x}" for byte in "世é".encode())]
    assert scores["text_offset"] == [0, 1, 1, 1, 2, 2]
    for name, score, top in list(
        zip(*map(scores.get, ["tokens", "token_logprobs", "top_logprobs"]), strict=True)
    )[1:]:
        assert top[name] == score
    _, reply = small.call(CHAT, {"messages": ASK, "logprobs": True} | options)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [(e["token"], e["bytes"]) for e in entries] == [("\\xc3", [0xC3]), ("\\xa9", [0xA9])]


def test_offsets_skip_a_special_token_that_the_text_leaves_out(small):
    body = {"prompt": "ab", "echo": True, "logprobs": 0, "max_tokens": 3, "ignore_eos": True}
    (choice,) = small.call(COMPLETIONS, body | {"logit_bias": {"256": 100}})[1]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("ab", [0, 1, 2, 2, 2])


def test_max_tokens_above_the_context_is_a_cap(small):
    context = small.call("/v1/models")[1]["data"][0]["max_model_len"]
    long = [{"role": "user", "content": "a" * (context - 24)}]
    bodies = {CHAT: {"messages": long}, RESPONSES: {"input": long}}
    for route, body in (bodies | {COMPLETIONS: {"prompt": "a" * (context - 3)}}).items():
        _, reply = small.call(route, body | {"max_tokens": 128_000, "ignore_eos": True})
        assert reply["usage"]["total_tokens"] == context
    _, reply = small.call(MESSAGES, bodies[CHAT] | {"max_tokens": 2**31 - 1, "ignore_eos": True})
    assert reply["stop_reason"] == "model_context_window_exceeded"


def test_top_p_0_is_greedy_over_http_grpc_and_offline(gateway, smol):
    options = {"top_p": 0, "temperature": 2, "max_tokens": 8}
    (greedy,) = smol.chat(ASK, SamplingParams(temperature=0, max_tokens=8), use_tqdm=False)
    (offline,) = smol.chat(ASK, SamplingParams(**options), use_tqdm=False)
    reply = gateway.client().chat.completions.create(model=SMOL, messages=ASK, **options)
    texts = reply.choices[0].message.content, over_grpc(gateway, **options).text
    assert {*texts, offline.outputs[0].text} == {greedy.outputs[0].text}


@pytest.mark.parametrize("streamed", [False, True])
def test_max_tokens_0_warms_the_cache_for_another_conversation(gateway, streamed):
    def ask(build, question, max_tokens):
        system = [{"type": "text", "text": text} for text in (BILLING % build, instructions)]
        history = [{"role": "user", "content": question}, {"role": "system", "content": machine}]
        options = {"system": system, "messages": history, "tools": [OPEN]}
        return message(gateway, streamed, max_tokens=max_tokens, **options)

    instructions, machine = f"{os.urandom(4).hex()} Be brief. " * 20, "The shell is bash. " * 60
    warm = ask("81b", "Hi", 0)
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    usage = ask("cc6", "Bye", 1).usage
    assert usage.cache_read_input_tokens > 19 * usage.input_tokens
