"""The unmodified openai SDK against a gateway and a worker. The offline API is the oracle."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_engine import SamplingParams
from tests.models import SMOL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def chat(gateway):
    with gateway.client() as client:
        yield lambda **options: client.chat.completions.create(
            **{"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 24} | options
        )


@pytest.fixture
def complete(gateway):
    with gateway.client() as client:
        yield lambda prompt, **options: client.completions.create(
            **{"model": SMOL, "prompt": prompt, "temperature": 0} | options
        )


def offline(smol, prompt, **params):
    (result,) = smol.generate(prompt, SamplingParams(**{"temperature": 0} | params), use_tqdm=False)
    return result


def test_models_and_health(gateway):
    (card,) = gateway.client().models.list()
    assert (card.id, card.max_model_len) == (SMOL, 8192)
    assert gateway.client().models.retrieve(SMOL) == card
    assert gateway.call("/health") == (200, None)


def test_a_chat_ends_by_itself(chat, smol):
    reply = chat()
    (expected,) = smol.chat(QUESTION, SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.message.content, choice.finish_reason) == (expected.outputs[0].text, "stop")
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == len(expected.outputs[0].token_ids)


def test_a_streamed_chat_is_the_whole_one_in_pieces(chat):
    options = {"temperature": 1, "seed": 5, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = chat(**options)
    *chunks, last = chat(**options, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message != whole.choices[1].message
    for choice in whole.choices:
        parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert len(parts) > 2
        assert [part.delta.role for part in parts[:2]] == ["assistant", None]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
        assert [part.finish_reason for part in parts[-2:]] == [None, choice.finish_reason]
        assert len(choice.logprobs.content[0].top_logprobs) == 2
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1


def test_every_sampling_option_reaches_the_engine(complete, smol):
    standard = {"temperature": 1.4, "seed": 3, "top_p": 0.9, "max_tokens": 20}
    standard |= {"frequency_penalty": 0.6, "presence_penalty": -0.4, "logit_bias": {260: 2}}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    (choice,) = complete("Once", **standard, extra_body=extra | {"return_token_ids": True}).choices
    assert choice.token_ids == offline(smol, "Once", **standard, **extra).outputs[0].token_ids


def test_without_a_seed_replies_differ(complete):
    assert len({complete("Once", temperature=2).choices[0].text for _ in range(2)}) == 2


@pytest.mark.parametrize("prompts", [["Paris is", "1, 2, 3,"], [[504, 3575], [33, 28, 34]]])
def test_a_list_of_prompts_gives_n_choices_each(complete, smol, prompts):
    reply, expected = complete(prompts, n=2), [offline(smol, prompt) for prompt in prompts]
    texts = [result.outputs[0].text for result in expected for _ in range(2)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in expected)
    assert complete(prompts[1]).choices[0].text == texts[2]


def test_a_stop_string_is_held_back_and_ends_the_request(complete, worker):
    before = worker.stats_when_idle().steps
    chunks = list(complete("1, 2, 3,", stop=["6, 7"], max_tokens=5000, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, 5, "
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].choices[0].stop_reason) == (
        "stop",
        "6, 7",
    )
    assert worker.stats_when_idle().steps - before < 100


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(complete, smol, max_tokens):
    prompt = "The sky is blue"
    reply = complete(prompt, echo=True, logprobs=1, max_tokens=max_tokens)
    expected = offline(smol, prompt, prompt_logprobs=1, max_tokens=2)
    scores, ids = reply.choices[0].logprobs, expected.prompt_token_ids
    assert reply.choices[0].text == prompt + (expected.outputs[0].text if max_tokens else "")
    assert "".join(scores.tokens) == reply.choices[0].text
    assert scores.token_logprobs[: len(ids)] == [None] + [
        entry[token].logprob
        for entry, token in zip(expected.prompt_logprobs[1:], ids[1:], strict=True)
    ]
    assert scores.text_offset[:4] == [0, 3, 7, 10]
    assert reply.usage.completion_tokens == max_tokens


def test_offsets_count_characters_that_span_tokens(complete):
    scores = complete("é 😀 x", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert len(scores.tokens) > 3
    assert (scores.tokens[-1], scores.text_offset[-1]) == (" x", 3)


def test_the_next_turn_reuses_the_last_unless_its_salt_differs(chat):
    salt = {"cache_salt": uuid.uuid4().hex}
    story = [{"role": "user", "content": "Tell me a story."}]
    first = chat(messages=story, max_tokens=40, extra_body=salt)
    turns = [*story, first.choices[0].message.to_dict(), {"role": "user", "content": "Go on."}]
    cached = [
        chat(
            messages=turns, max_tokens=1, extra_body=body
        ).usage.prompt_tokens_details.cached_tokens
        for body in (salt, {"cache_salt": uuid.uuid4().hex})
    ]
    assert first.usage.prompt_tokens_details.cached_tokens == cached[1] == 0
    assert cached[0] > first.usage.prompt_tokens + 16


def test_concurrent_requests_share_steps_and_get_their_own_answers(complete, worker):
    def ask(seed):
        reply = complete("Once", temperature=1, seed=seed, extra_body={"ignore_eos": True})
        return reply.choices[0].text

    alone, before = [ask(seed) for seed in range(8)], worker.stats_when_idle().steps
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone
    assert worker.stats_when_idle().steps - before < 8 * 16


def test_text_cannot_break_an_event_in_two(gateway):
    prompt = "a\u2028b\u2029c\x85d\r\n\ndata: [DONE]\n\n"
    body = {"prompt": prompt, "echo": True, "max_tokens": 0, "stream": True}
    reply = gateway.send("/v1/completions", body).getresponse()
    assert reply.headers["content-type"] == "text/event-stream"
    assert reply.read().decode().splitlines()[1:] == ["", "data: [DONE]", ""]
    (chunk,) = gateway.client().completions.create(model=SMOL, **body)
    assert chunk.choices[0].text == prompt
