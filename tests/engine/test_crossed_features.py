"""Engines and requests drawn at random: whatever features meet, the bits are a plain run's."""

import dataclasses
import functools
import itertools
import random
from collections import defaultdict

import numpy as np
import pytest

from llm_engine import LLM, SamplingParams, StructuredOutputsParams
from llm_engine.execution.recurrent_state import StateLayout
from llm_proto.hub.adapter_files import AdapterFiles
from llm_proto.step import Finish
from tests.effort import EFFORT
from tests.engine.test_transfers import Manual
from tests.families.checkpoints import save_adapter
from tests.models import ATTENTION_VARIANTS, EOS, HYBRIDS, RELATIVES

SEEDS = 2 * EFFORT  # at the least, for each case
REQUESTS, LONGEST = 36, 160
LETTERS = [64, 65, 66, 67]  # a to d
LIST = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 6}
SEVENS = {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 70}
GRAMMARS = [
    StructuredOutputsParams(json={"type": "object", "properties": {"a": LIST}, "required": ["a"]}),
    StructuredOutputsParams(json=LIST | {"items": SEVENS, "uniqueItems": True}),
    StructuredOutputsParams(regex="(ab|cd){8,40}"),
    StructuredOutputsParams(grammar='root ::= "(" root ")" | "abcabcabcabc" [a-d]*'),
    StructuredOutputsParams(grammar='root ::= "abababababab" stuck\nstuck ::= stuck'),
]
# Each feature must have touched a request that was compared, and each pair of these the same one.
CROSSED = [
    *("grammar", "adapter", "accepted draft", "chunked"),
    *("preempted", "prefix hit", "loaded", "handed off"),
]
FEATURES = [*CROSSED, "penalty", "sampled", "logprobs", "prompt logprobs", "aborted"]
WANTED = {*FEATURES, *map(frozenset, itertools.combinations(CROSSED, 2))}
WANTED |= {Finish.STOP, Finish.LENGTH, Finish.ERROR}


def draw_params(rng):
    def maybe(chance, **options):
        return options if rng.random() < chance else {}

    most = rng.choice([1, 7, 30, 60, 60, None])
    return SamplingParams(
        seed=rng.randrange(2**40),
        temperature=rng.choice([0, 0, 0.3, 1]),
        max_tokens=most,
        ignore_eos=rng.random() < 0.7,
        logprobs=rng.choice([None, 0, 2, 20]),
        **maybe(0.15, prompt_logprobs=rng.choice([0, 3])),
        **maybe(0.3, top_k=rng.choice([0, 9]), top_p=rng.choice([1, 0.8]), min_p=0.02),
        **maybe(0.3, repetition_penalty=1.05, frequency_penalty=0.1, presence_penalty=-0.3),
        **maybe(0.3, logit_bias=dict.fromkeys(LETTERS, 6) | {EOS: 4}),
        **maybe(0.2, stop_token_ids=rng.sample(range(EOS), 8)),
        **maybe(0.2, min_tokens=min(most or 20, 20)),
        **maybe(0.3, structured_outputs=rng.choice(GRAMMARS)),
        **maybe(0.1, allowed_token_ids=[*LETTERS, EOS]),
        **maybe(0.1, bad_words=["ac", "cca", "bbbb"]),
    )


def pool_blocks(rng, engine, longest_draft):
    """The smallest pool holds just one of the longest requests."""
    kv_cache, runner = engine.scheduler.kv_cache, engine.executor
    blocks = rng.choice([10, 10, 13, 40]) * kv_cache.groups
    blocks += rng.choice([10, 10, 20]) * len(kv_cache.cross.specs) if kv_cache.cross else 0
    if kv_cache.checkpoints:
        live = StateLayout(runner.model.states, longest_draft).live_bytes // runner.block_bytes + 1
        blocks += rng.choice([1, 2, 2, 6]) * live + kv_cache.checkpoints.spec.checkpoint
    return blocks


def draw_settings(rng, drafter, engine):
    if drafter != "none":
        drafter = drafter | {
            "adaptive": rng.random() < 0.2,
            "num_speculative_tokens": rng.choice([1, 3, 3, 7]),
        }
    longest_draft = 0 if drafter == "none" else drafter["num_speculative_tokens"]
    return {
        "speculative_config": drafter,
        "num_gpu_blocks_override": pool_blocks(rng, engine, longest_draft),
        "max_num_seqs": rng.choice([2, 6, 16, 16]),
        "max_num_batched_tokens": rng.choice([9, 24, 70, None]),
        "long_prefill_token_threshold": rng.choice([0, 0, 7]),
        "enable_prefix_caching": rng.random() < 0.85,
        "scheduling_policy": rng.choice(["fcfs", "priority", "slo"]),
        "max_loras": rng.choice([1, 2, 2]),
        "enforce_eager": rng.random() < 0.1,
        "tick": rng.choice([0.002, 0.02]),  # with slow steps, slo does not run ahead
    }


def rows_of(step, requests):
    """Each token's request, and all that a client is told with that token."""
    for token in step or ():
        params, told = requests[token.request_id].params, [token.id, token.finish]
        if params.logprobs is not None and token.finish != Finish.ERROR:
            chosen, rank, ids, top = step.logprobs.take(token.row)
            told += [chosen, rank, ids[: params.logprobs].tolist(), top[: params.logprobs].tolist()]
        # A draft never comes with a first token, so this is that token's step.
        if (scores := step.prompt_logprobs.get(token.request_id)) is not None:
            told += [column.tolist() for column in scores]
        yield token, told


def submit(engine, compiler, request):
    """As a worker does."""
    if request.adapter is not None:
        request = dataclasses.replace(request, adapter=engine.load_adapter(request.adapter))
    engine.check(request)
    compiled = request.grammar and compiler.compile(request.grammar).result()
    engine.add(request, compiled and compiled.matcher(request.stop_token_ids))


class Plain:
    """One request at a time, in one chunk, with no cache and no drafts."""

    def __init__(self, folder, compiler):
        settings = {"speculative_config": "none", "enable_prefix_caching": False}
        llm = LLM(folder, max_model_len=LONGEST, enable_lora=True, threads=1, **settings)
        self.text, self.engine, self.compiler = llm._text, llm._engine, compiler

    def run(self, request):
        submit(self.engine, self.compiler, request)
        rows = []
        while self.engine.busy:
            rows += [told for _, told in rows_of(self.engine.step(), {request.id: request})]
        return rows


class Replica(Manual):
    """It notes which features have touched each request."""

    def __init__(self, folder, store, features, tick, **settings):
        super().__init__(
            folder, store, max_model_len=LONGEST, enable_lora=True, threads=1, **settings
        )
        self.scheduler, self.features = self.engine.scheduler, features
        # Policies and draft lengths go by the clock, and a seed should always take the same course.
        self.scheduler.meter.clock = itertools.count(0, tick).__next__
        self.scheduler.enable_fairness()  # as in a worker
        self.drafter, self.fates = settings["speculative_config"], set()
        self.encoded = {}  # each request's encoder tokens, which count as cached too
        self.scheduler.update = functools.partial(self.note_drafts, self.scheduler.update)

    def note_drafts(self, update, plan, result):
        """Those of the grade 0 come from a network, and the others from a lookup."""
        for drafted, accepted, grade in zip(*result.acceptance or (), strict=True):
            source = self.drafter["method"], "lookup" if grade else "network"
            signs = {"accepted": accepted, "rejected": accepted < drafted}
            self.fates |= {(*source, name) for name, sign in signs.items() if sign}
        return update(plan, result)

    def end_a_transfer(self, rng):
        held, loaded = set(self.transfers.held), self.transfers.loaded
        self.finish(rng.randrange(len(self.pending)), rng.choice([999, 999, 999, 2, 0]))
        for sequence in held - self.transfers.held if self.transfers.loaded > loaded else ():
            self.features[sequence.request.id].add("loaded")

    def note(self, step):
        for plan, _ in self.engine.in_flight:
            for request_id in self.scheduler.table.request_ids[plan.slots[~plan.samples]].tolist():
                self.features[request_id].add("chunked")
        for token in step or ():
            signs = {
                "prefix hit": token.cached_tokens > self.encoded.get(token.request_id, 0),
                "preempted": step.preemptions[token.row],
                "accepted draft": (step.request_ids == token.request_id).sum() > 1,
            }
            self.features[token.request_id] |= {name for name, sign in signs.items() if sign}

    def assert_the_pool_adds_up(self):
        held = np.flatnonzero(holders := np.array(self.pool.holders)).tolist()
        in_use = sum(1 + len(self.pool._tails.get(block, ())) for block in held)
        assert self.pool.free + in_use == self.pool.size
        assert (holders >= 0).all()


class Scenario:
    """Three replicas share a store. Requests come, move and leave at random."""

    def __init__(self, rng, folder, plain, drafters, adapters):
        self.rng, self.plain, self.adapters = rng, plain, adapters
        self.features, store = defaultdict(set), {}
        self.replicas = [
            Replica(folder, store, self.features, **draw_settings(rng, drafter, plain.engine))
            for drafter in rng.sample(drafters, 3)
        ]
        self.histories = [
            (rng.choices(range(EOS), k=90), None),
            (rng.choices(LETTERS, k=90), None),
            (rng.choices(LETTERS, k=9) * 10, rng.choice(adapters)),
        ]
        self.requests, self.expected, self.got, self.places = {}, {}, defaultdict(list), {}
        self.ids, self.originals = itertools.count(), []

    def run(self):
        rng = self.rng
        for _ in range(50_000):
            if len(self.requests) < REQUESTS and rng.random() < 0.3:
                self.repeat() if self.requests and rng.random() < 0.5 else self.add()
            if self.places and rng.random() < 0.03:
                self.hand_off(rng.choice(list(self.places)))
            if self.places and rng.random() < 0.006:
                self.abort(rng.choice(list(self.places)))
            self.turn(rng.choice(self.replicas))
            is_busy = any(replica.engine.busy or replica.pending for replica in self.replicas)
            if len(self.requests) == REQUESTS and not self.places and not is_busy:
                return
        pytest.fail("the replicas never became idle")

    def add(self):
        """It begins as an earlier prompt and its reply did, mostly under the same adapter."""
        rng, params = self.rng, draw_params(self.rng)
        history, adapter = rng.choice(self.histories)
        adapter = adapter if rng.random() < 0.6 else rng.choice([None, *self.adapters])
        prompt = history[: rng.choice([0, 15, 31, 47, 64, 100])] + rng.choices(LETTERS, k=1)
        # A salt that is an adapter's digest must not stand for that adapter.
        salt = self.adapters[0].digest if rng.random() < 0.1 else None
        options = {"priority": rng.randint(0, 2), "cache_salt": salt, "adapter": adapter}
        if sides := self.plain.text.encoder_decoder:  # one prompt comes with several inputs
            tokens = np.int32(self.histories[0][0][: rng.choice([1, 32, 32, 32, 90])])
            options["encoder_inputs"] = [sides.encoder_input(tokens)]
        (decoder,) = self.plain.text.lower([np.int32(prompt)], params, **options)
        request = dataclasses.replace(decoder.request, id=next(self.ids))
        rows = self.plain.run(request)
        self.histories.append((prompt + [max(row[0], 0) for row in rows], adapter))
        self.originals.append((request, rows))
        self.start(request, rows)

    def repeat(self):
        request, rows = self.rng.choice(self.originals)
        self.start(dataclasses.replace(request, id=next(self.ids)), rows)

    def start(self, request, rows):
        self.requests[request.id], self.expected[request.id] = request, rows.copy()
        signs = {
            "grammar": request.grammar,
            "adapter": request.adapter,
            "penalty": request.params.frequency_penalty,
            "sampled": request.params.temperature,
            "logprobs": request.params.logprobs is not None,
            "prompt logprobs": request.params.prompt_logprobs is not None,
        }
        self.features[request.id] |= {name for name, sign in signs.items() if sign}
        self.place(request, self.replicas)

    def place(self, request, replicas):
        replica = self.places[request.id] = self.rng.choice(replicas)
        replica.encoded[request.id] = request.input_length - len(request.prompt)
        submit(replica.engine, self.plain.compiler, replica.with_stored_blocks(request))

    def hand_off(self, request_id):
        """As a gateway does, under a new id."""
        (old := self.places.pop(request_id)).engine.abort(request_id)
        new_id, rows = next(self.ids), self.got[request_id]
        output = np.int32([row[0] for row in rows])
        request = dataclasses.replace(self.requests[request_id], id=new_id, output=output)
        self.requests[request_id] = request
        for table in (self.requests, self.expected, self.got, self.features):
            table[new_id] = table.pop(request_id)
        self.features[new_id] |= {"handed off"} if rows else set()
        self.place(request, [replica for replica in self.replicas if replica is not old])

    def abort(self, request_id):
        self.places.pop(request_id).engine.abort(request_id)
        del self.expected[request_id][len(self.got[request_id]) :]
        self.features[request_id].add("aborted")

    def turn(self, replica):
        rng, step = self.rng, replica.engine.step()
        replica.note(step)
        for token, told in rows_of(step, self.requests):
            assert self.places[token.request_id] is replica
            self.got[token.request_id].append(told)
            if token.finish:
                del self.places[token.request_id]
        while replica.pending and rng.random() < 0.4:
            replica.end_a_transfer(rng)
        if rng.random() < 0.002:
            replica.pool.forget()
        # A state does not grow, so its pool seldom runs short once a sequence is admitted.
        scheduler, queue = replica.scheduler, replica.scheduler.running_queue
        if scheduler.kv_cache.checkpoints and len(queue.running) and rng.random() < 0.03:
            queue.preempt(scheduler.table.sequences[rng.choice(queue.running.tolist())])
        if rng.random() < (0.002 if replica.scheduler.waiting.chosen is None else 0):
            replica.scheduler.waiting.isolate()
            replica.scheduler.preempt_all()
        elif rng.random() < 0.2:
            replica.scheduler.waiting.end_isolation()
        replica.assert_the_pool_adds_up()

    def check(self, seed):
        """Yields each request's way of ending, its features and their pairs, and drafts' fates."""
        for replica in self.replicas:
            yield from replica.fates
            assert replica.pool.free == replica.pool.size, seed
            assert not replica.scheduler.sequences, seed
            assert not replica.engine.grammars, seed
        for request_id, expected in self.expected.items():
            features = self.features[request_id]
            assert self.got[request_id] == expected, (seed, features)
            yield from (Finish(row[1]) for row in expected[-1:])
            yield from (*features, *map(frozenset, itertools.combinations(features, 2)))


@pytest.mark.parametrize(
    ("family", "methods"),
    [
        ("deep", ["ngram", "self_draft", "draft_model", "eagle3", "medusa"]),
        ("gemma3", ["ngram", "self_draft", "draft_model"]),  # with sliding windows
    ],
    ids=["heads", "windows"],
)
def test_any_mix_of_features_gives_the_bits_of_a_plain_run(
    tiny, nearly, config_of, compiler, tmp_path, family, methods
):
    folder = tiny(family)
    drafters = [
        {"method": method, "model": nearly(folder)}
        if method == "draft_model"
        else config_of(method)
        for method in methods
    ]
    fates = ["self_draft"], ["lookup", "network"], ["accepted", "rejected"]
    wanted = WANTED | set(itertools.product(*fates))
    cross(family, folder, drafters, wanted, compiler, tmp_path)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_recurrent_state_keeps_the_bits(tiny, with_head, config_of, compiler, tmp_path, family):
    """A hit of such a model is a checkpoint's, and a rejected draft rolls its state back."""
    has_head = family in ("qwen3.5", "nemotron-h-moe")
    folder = with_head(family) if has_head else tiny(family)
    drafters = [config_of("ngram"), config_of("mtp" if has_head else "ngram")]
    sources = [("ngram", "lookup"), *[("mtp", "network")] * has_head]
    wanted = {(*source, fate) for source in sources for fate in ("accepted", "rejected")}
    # All pairs of features, for one with attention and one without.
    wanted |= WANTED if family in ("qwen3.5", "mamba2") else {*CROSSED}
    cross(family, folder, drafters, wanted, compiler, tmp_path, seeds=EFFORT)


@pytest.mark.parametrize("family", [f for f in ATTENTION_VARIANTS if f != "gemma4-unified"])
def test_sinks_caps_and_shared_kv_keep_the_bits(
    tiny, with_head, config_of, compiler, tmp_path, family
):
    folder = with_head(family) if family == "mimo" else tiny(family)
    drafters = [config_of("ngram"), config_of("mtp" if family == "mimo" else "self_draft")]
    cross(family, folder, drafters, {*CROSSED}, compiler, tmp_path, seeds=EFFORT)


@pytest.mark.parametrize("family", ["deepseek3.2", "glm5"])
def test_sparse_attention_keeps_the_bits(with_head, config_of, compiler, tmp_path, family):
    drafters = [config_of("self_draft"), config_of("mtp")]
    wanted = {*CROSSED, ("mtp", "network", "accepted"), ("self_draft", "network", "rejected")}
    cross(family, with_head(family), drafters, wanted, compiler, tmp_path, seeds=EFFORT)


@pytest.mark.parametrize("family", RELATIVES)
def test_near_relatives_keep_the_bits(tiny, with_head, config_of, compiler, tmp_path, family):
    has_head = family == "glm4-moe"
    folder = with_head(family) if has_head else tiny(family)
    drafters = [config_of("ngram"), config_of("mtp" if has_head else "self_draft")]
    wanted = {*CROSSED, *[("mtp", "network", "accepted")] * has_head}
    cross(family, folder, drafters, wanted, compiler, tmp_path, seeds=EFFORT)


@pytest.mark.parametrize("family", ["bart", "flan-t5"])
def test_cross_attention_keeps_the_bits(tiny, config_of, compiler, tmp_path, family):
    """Evicted inputs are encoded again, under prefixes that are still cached or stored."""
    drafters = [config_of("ngram")] * 2
    cross(family, tiny(family), drafters, {*CROSSED}, compiler, tmp_path, seeds=EFFORT)


def cross(family, folder, drafters, wanted, compiler, tmp_path, seeds=SEEDS):
    folders = [save_adapter(folder, tmp_path / str(i), i, rank=2 + 7 * i) for i in range(3)]
    adapters, plain = [AdapterFiles(str(f)).adapter for f in folders], Plain(folder, compiler)
    seen = set()
    # A seed's course depends on the machine's bits, so some machines need a few more.
    for seed in range(seeds + 20):
        rng = random.Random(f"{family} {seed}")
        (scenario := Scenario(rng, folder, plain, [*drafters, "none"], adapters)).run()
        seen.update(scenario.check(seed))
        if seed + 1 >= seeds and seen >= wanted:
            break
    assert wanted - seen == set()
