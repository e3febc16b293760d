"""A thinking budget closes reasoning, which this random model never would by itself."""

import dataclasses
import json

import numpy as np
import pytest

from llm_engine import LLM, SamplingParams, StructuredOutputsParams
from llm_proto import grammar as wire
from llm_text import Toolbox
from tests.engine.grammars import COMPILER, END, TOKENS, allowed, tokenize
from tests.models import TEMPLATE

ASK = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny, compiler):
    llm = LLM(tiny(), chat_template=TEMPLATE + "<think>{# </think> #}")
    llm._compiler = compiler
    return llm


def params(budget, **more):
    letters = list(range(64, 90))
    options = {
        "seed": 0,
        "max_tokens": 40,
        "ignore_eos": True,
        "logit_bias": dict.fromkeys(letters, 30),
    }
    return SamplingParams(thinking_token_budget=budget, **options | more)


def test_reasoning_ends_at_the_budget_and_is_the_same_until_then(llm):
    free, none, cut, late = (
        llm.chat(ASK, params(budget), use_tqdm=False)[0].outputs[0].text
        for budget in (-1, 0, 9, 99)
    )
    assert "</think>" not in free
    assert late == free
    assert none.startswith("</think>")
    assert cut[:17] == f"{free[:9]}</think>"
    assert len(cut) == 40


def test_speculation_changes_no_token(llm, tiny, compiler):
    config = {"method": "ngram", "adaptive": False}
    drafting = LLM(tiny(), chat_template=llm._text.template, speculative_config=config)
    drafting._compiler = compiler
    for budget in range(6, 14):
        repeating = params(budget, logit_bias={64: 100})
        plain, drafted = (
            one.chat(ASK, repeating, use_tqdm=False)[0].outputs[0].text for one in (llm, drafting)
        )
        assert (drafted, drafted.index("</think>")) == (plain, budget)


def test_a_prompt_that_has_closed_its_reasoning_needs_no_budget(llm):
    outputs = [llm.generate("</think>", params(b), use_tqdm=False)[0].outputs for b in (None, 0)]
    assert outputs[0] == outputs[1]


def test_a_grammar_takes_over_after_it_and_a_handed_over_request_goes_on_alike(llm):
    text = llm._text
    given = StructuredOutputsParams(json={"enum": [[1, 2]]}, disable_any_whitespace=True)
    form = text.reply_form("<think>", Toolbox())
    (choice,) = text.lower([text.encode("x")], params(5, structured_outputs=given), form=form)

    def run(request):
        llm._engine.add(request, llm._matcher(request))
        tokens = []
        while llm._engine.busy:
            tokens += [token.id for token in llm._engine.step() or ()]
        return tokens

    tokens = run(choice.request)
    thought, _, answer = text.tokenizer.decode(tokens[:-1]).partition("</think>")
    assert (len(thought), json.loads(answer)) == (5, [1, 2])
    for cut in 3, 5, 8:
        resumed = dataclasses.replace(choice.request, id=100 + cut, output=np.int32(tokens[:cut]))
        assert run(resumed) == tokens[cut:]


def following(text, budget):
    """The bytes that must come next, or None if the model is free."""
    source = wire.encode(wire.ThinkingBudget(budget, "<think>", "</think>"))
    matcher = COMPILER.compile(source).result().matcher([END])
    assert all(map(matcher.accept_token, tokenize(text) if isinstance(text, str) else text))
    assert matcher.accept_token(ord("x"))
    matcher.rollback(1)
    options = allowed(matcher)
    return TOKENS[options[0]] if len(options) == 1 else None


@pytest.mark.parametrize(
    ("text", "budget", "expected"),
    [
        ("", 0, None),
        ("\n<think>", 0, b"<"),
        ("<think>xy", 3, None),
        ("<think>xyz", 3, b"<"),
        ("<think></t", 3, b"h"),
        ("<think></think>xyz", 3, None),
        ("No <think>xyz", 3, None),
        (list(b"<think>x\xe2\x82"), 3, None),
        (list(b"<think>x\xe2\x82\xac"), 3, b"<"),
    ],
)
def test_it_counts_from_the_start_marker_and_waits_for_a_whole_character(text, budget, expected):
    assert following(text, budget) == expected
