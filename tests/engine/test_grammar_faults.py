"""A grammar that is costly, stuck or broken fails its own request, and nothing else."""

import dataclasses
import itertools
import subprocess
import sys
from collections import defaultdict

import numpy as np
import psutil
import pytest

from llm_engine import LLM, InvalidRequest, SamplingParams, StructuredOutputsParams
from llm_engine.decoding.grammar.with_xgrammar.protocol import CompileQuota
from llm_proto import grammar as wire
from llm_proto.step import Finish
from llm_text.grammar import formats
from llm_text.grammar.lowering import lower

REPLY = 'abababab</think>{"a": 1, "b": 2}'
FORCED = lower(formats.text(REPLY)).source


class Watched:
    """A real matcher. Before each call it tells `before`, which may raise or spend time."""

    def __init__(self, inner, before):
        self.inner, self.before, self.tokens = inner, before, []

    def accept_token(self, token_id):
        self.before("accept")
        self.tokens.append(token_id)
        return self.inner.accept_token(token_id)

    def rollback(self, count):
        self.before("rollback")
        del self.tokens[-count:]
        self.inner.rollback(count)

    def fill_next_token_bitmask(self, bitmask, index):
        self.before("fill")
        return self.inner.fill_next_token_bitmask(bitmask, index)


class Rig:
    """Its prompts quote the reply, so that drafts are made and accepted."""

    def __init__(self, folder, compiler):
        self.llm = LLM(folder, speculative_config={"method": "ngram", "adaptive": False})
        self.llm._compiler = self.compiler = compiler
        self.engine, self.encode = self.llm._engine, self.llm.get_tokenizer().encode
        self.now = 0.0
        self.engine.grammars.clock = lambda: self.now

    def add(self, before=lambda call: None):
        prompt = np.int32(self.encode(f"{REPLY} {REPLY} "))
        (decoder,) = self.llm._text.lower([prompt], SamplingParams(max_tokens=60))
        request = dataclasses.replace(decoder.request, grammar=FORCED)
        real = self.compiler.compile(FORCED).result().matcher(request.stop_token_ids)
        self.engine.add(request, matcher := Watched(real, before))
        return matcher

    def run(self):
        """How each request ended, in the order of adding. `steps` has the tokens of each step."""
        finishes, self.steps = {}, defaultdict(list)
        while self.engine.busy:
            for token in self.engine.step() or ():
                self.steps[token.step].append(token.id)
                finishes[token.request_id] = token.finish
        stats = self.engine.scheduler.stats
        assert (stats.free_blocks, len(self.engine.grammars)) == (stats.total_blocks, 0)
        return [finishes[key] for key in sorted(finishes)]

    def slow(self, seconds):
        def before(call):
            self.now += seconds * (call == "fill")

        return before


@pytest.fixture
def rig(tiny, compiler):
    return Rig(tiny(), compiler)


def test_a_matcher_gets_each_token_once_when_reasoning_ends_inside_a_draft(rig):
    matcher = rig.add()
    assert rig.run() == [Finish.STOP]
    texts = [rig.llm.get_tokenizer().decode(tokens) for tokens in rig.steps.values()]
    assert "".join(texts).removesuffix("<eos>") == REPLY
    assert any(">{" in text for text in texts)
    *before_last, _ = rig.steps.values()
    assert matcher.tokens == [token for tokens in before_last for token in tokens]


@pytest.mark.parametrize("error", [RuntimeError, IndexError])
@pytest.mark.parametrize("call", ["accept", "fill", "rollback"])
def test_a_matcher_that_raises_midway_fails_its_request_alone(rig, call, error):
    calls = itertools.count(1)

    def before(name):
        if name == call and next(calls) >= (1 if call == "rollback" else 9):
            raise error("a fault of the library")

    rig.add(), rig.add(before), rig.add()
    assert rig.run() == [Finish.STOP, Finish.ERROR, Finish.STOP]


def test_masks_may_be_slow_for_a_while_but_not_for_long(rig):
    rig.add(rig.slow(0.03)), rig.add()
    assert rig.run() == [Finish.STOP] * 2
    rig.add(rig.slow(0.8)), rig.add()
    assert rig.run() == [Finish.ERROR, Finish.STOP]


def test_many_slow_masks_cannot_each_hold_up_the_others(rig):
    for _ in range(40):
        rig.add(rig.slow(0.1))
    rig.add(rig.slow(0.004))
    finishes = rig.run()
    assert (finishes.count(Finish.ERROR) >= 39, finishes[-1]) == (True, Finish.STOP)
    assert rig.now < 40  # and not 2 s for each


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_grammar_with_no_way_on_fails_alone_and_leaves_the_cache(tiny, compiler, family):
    llm, prompt = Rig(tiny(family), compiler).llm, [1] * 100
    stuck = StructuredOutputsParams(grammar='root ::= "a" stuck\nstuck ::= stuck')
    params = [SamplingParams(structured_outputs=stuck), SamplingParams(ignore_eos=True)]
    results = llm.generate([prompt] * 2, params, use_tqdm=False)
    assert [result.outputs[0].finish_reason for result in results] == ["error", "length"]
    assert llm.generate(prompt, params[1], use_tqdm=False)[0].num_cached_tokens == 96


def compiled(compiler, format):
    """By xgrammar."""
    return compiler.compile(wire.encode(wire.StructuralTag(format))).result()


def test_a_compile_that_takes_too_long_is_killed(compiler, monkeypatch):
    monkeypatch.setattr(compiler.xgrammar, "quota", CompileQuota(seconds=1))
    optional = {f"p{i}": {"type": "integer"} for i in range(400)}
    schema = {"type": "object", "properties": optional, "maxProperties": 200}
    with pytest.raises(InvalidRequest, match="needs over 1 s or 2 GiB"):
        compiled(compiler, {"type": "json_schema", "json_schema": schema})
    assert compiled(compiler, formats.text("after a slow one"))


def test_a_compile_that_takes_too_much_memory_is_refused(compiler, monkeypatch):
    words = formats.either(*(formats.text(f"{i} words") for i in range(3000)))
    with monkeypatch.context() as patch:
        patch.setattr(compiler.xgrammar, "quota", CompileQuota(memory_bytes=0))
        with pytest.raises(InvalidRequest, match="needs over 30 s or 0 GiB"):
            compiled(compiler, words)
    assert compiled(compiler, words)


def test_a_crash_of_the_compiler_is_a_refusal_and_a_dead_one_is_replaced(compiler):
    schema = {"type": "string", "pattern": "(" * 10**5 + ")" * 10**5}  # users cannot send this
    with pytest.raises(InvalidRequest, match="crashed the compiler"):
        compiled(compiler, {"type": "json_schema", "json_schema": schema})
    with pytest.raises(InvalidRequest, match='Rule "x" is not defined'):
        compiled(compiler, formats.constraint(StructuredOutputsParams(grammar="root ::= x")))
    psutil.Process(compiler.xgrammar._helper._process.pid).kill()
    compiler.xgrammar._helper._process.wait()
    assert compiled(compiler, formats.text("after a dead one"))


def test_a_lark_grammar_that_crashes_llguidance_is_refused(compiler):
    def chain(length):
        rules = "".join(f'A{i}: "x" A{i + 1} | "y"\n' for i in range(length))
        lark = {"type": "grammar", "syntax": "lark", "grammar": f'start: A0\n{rules}A{length}: "z"'}
        return compiler.compile(lower(lark).source).result()

    with pytest.raises(InvalidRequest, match="crashed the compiler"):
        chain(30_000)
    assert chain(30)


def test_a_schema_whose_rules_nest_thousands_deep_does_not_overflow_the_stack(compiler):
    levels = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(3000)}
    schema = {"$defs": levels | {"3000": {}}, "$ref": "#/$defs/0"}
    assert compiler.compile(lower(formats.json_value(schema, "schema")).source).result()


def test_xgrammars_helper_compiles_without_torch():
    code = """
from llm_engine.decoding.grammar.with_xgrammar.light_import import import_xgrammar, sys
import_xgrammar()
import xgrammar
grammar = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(["a"])).compile_grammar('root ::= "a"')
print(bool(grammar.serialize_json()), "torch._C" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"


def test_the_cache_is_bounded(compiler, monkeypatch):
    monkeypatch.setattr(compiler, "cache_bytes", 20_000)
    words = [formats.text(f"word {i}") for i in range(40)]
    first, *_, last = [compiled(compiler, word) for word in words]
    assert compiled(compiler, words[-1]) is last
    assert compiled(compiler, words[0]) is not first
