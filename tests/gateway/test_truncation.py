"""Responses' `truncation: "auto"`. The model has a token for each byte."""

import pytest

from llm_gateway.dialects.openai_responses import ResponsesRequest
from llm_gateway.dialects.truncation import newest_turns
from llm_gateway.models import ServedModel
from llm_proto import InvalidRequest
from llm_proto.hub.model_files import ModelFiles
from llm_text import TextModel

CONTEXT = 400


def turn(number):
    return [
        {"role": "user", "content": f"question {number}"},
        {"role": "assistant", "content": f"answer {number}"},
    ]


HISTORY = [item for number in range(20) for item in turn(number)]
LAST = [{"role": "user", "content": "Last?"}]


@pytest.fixture(scope="module")
def prompt(tiny):
    text = TextModel(ModelFiles(str(tiny())))

    def lowered(items, context=CONTEXT, pool=0, **fields):
        model = ServedModel(["text"], "", text, None, max_model_len=context, max_length=pool)
        body = {"instructions": "Be brief.", "input": items, "truncation": "auto"} | fields
        return ResponsesRequest(body, model).choices[0].request.prompt.tolist()

    return lowered


def untruncated(prompt, items):
    return prompt(items, 10**5, truncation="disabled")


@pytest.mark.parametrize("asked", [None, *range(1, 330, 23)])
def test_it_keeps_the_most_whole_turns_that_leave_room(prompt, asked):
    room = min(asked or CONTEXT // 4, CONTEXT // 2)
    endings = (untruncated(prompt, HISTORY[start:] + LAST) for start in range(0, 41, 2))
    expected = next(tokens for tokens in endings if len(tokens) + room <= CONTEXT)
    assert prompt(HISTORY + LAST, max_output_tokens=asked) == expected
    assert prompt(HISTORY + LAST, 10**4, CONTEXT, max_output_tokens=asked) == expected


def test_what_fits_is_left_whole(prompt):
    items = HISTORY[1:4] + LAST
    assert prompt(items) == prompt(items, max_output_tokens=CONTEXT) == untruncated(prompt, items)


def test_system_messages_stay_and_the_last_turn_takes_the_room_it_needs(prompt):
    rules = [{"role": "developer", "content": "Rhyme."}, {"role": "system", "content": "Smile."}]
    last = [{"role": "user", "content": "Long. " * 35}]
    items = [rules[0], *HISTORY[:6], rules[1], *HISTORY[6:], *last]
    assert prompt(items, max_output_tokens=CONTEXT) == untruncated(prompt, rules + last)


def step(number, output="2"):
    call = {"type": "function_call", "call_id": str(number), "name": "f", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": str(number), "output": output}]


def test_a_result_never_loses_its_call(prompt):
    call, result = step(0, "2" * 80)
    loop = [*turn("x")[:1], call, *LAST, result]
    assert prompt(HISTORY + loop, max_output_tokens=CONTEXT) == untruncated(prompt, loop)


def test_an_agents_long_turn_keeps_its_task_and_its_newest_calls(prompt):
    steps = [item for number in range(12) for item in step(number, f"result {number}")]
    endings = (untruncated(prompt, LAST + steps[start:]) for start in range(0, 24, 2))
    expected = next(tokens for tokens in endings if len(tokens) + 50 <= CONTEXT)
    assert expected != untruncated(prompt, LAST + steps)
    assert prompt(HISTORY + LAST + steps, max_output_tokens=50) == expected


@pytest.mark.parametrize(("asked", "room"), [(50, 50), (None, 100), (150, 150), (CONTEXT, 200)])
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_last_turn_that_is_too_long_loses_its_beginning(prompt, asked, room, in_parts):
    def said(text):
        content = [{"type": "input_text", "text": text}] if in_parts else text
        return [{"role": "user", "content": content}]

    text = " ".join(map(str, range(120)))
    fitting = CONTEXT - room - (len(untruncated(prompt, said(text))) - len(text))
    expected = untruncated(prompt, said(text[-fitting:]))
    assert prompt(HISTORY + said(text), max_output_tokens=asked) == expected


def test_a_huge_result_is_cut_and_its_question_is_not(prompt):
    def loop(output):
        return LAST + step(0, output)

    tokens = prompt(loop("x" * 10**5), max_output_tokens=50)
    assert 50 <= CONTEXT - len(tokens) < 70
    kept = len(tokens) - len(untruncated(prompt, loop("")))
    assert tokens == untruncated(prompt, loop("x" * kept))


@pytest.mark.parametrize(
    ("items", "truncation"),
    [([{"role": "system", "content": "word " * 400}, *LAST], "auto"), (HISTORY + LAST, "disabled")],
)
def test_what_cannot_be_dropped_is_too_long(prompt, items, truncation):
    with pytest.raises(InvalidRequest, match="maximum context length is 400") as caught:
        prompt(items, truncation=truncation, max_output_tokens=50)
    assert (caught.value.field, caught.value.code) == ("input", "context_length_exceeded")


def test_the_work_follows_what_is_kept():
    messages, rendered = [item for number in range(8000) for item in turn(number)], []

    def fits(tried):
        rendered.extend(tried)
        return len(tried) <= 101

    assert newest_turns(messages, fits) == messages[-100:]
    assert len(rendered) < 1000
