"""A hybrid's ranks match one rank, and keep the promise within their layout."""

import pytest

from llm_engine import SetupError
from llm_engine.models.loading import ModelLoader
from llm_engine.parallel.config import ParallelConfig
from llm_engine.parallel.partition import ModelPartition
from llm_proto.hub.model_files import ModelFiles
from llm_proto.settings import EngineSettings
from tests.engine.test_same_tokens import PARAMS, PROMPTS, bits, run
from tests.models import random_prompts
from tests.parallel.ranks import assert_alike, started
from tests.parallel.test_layouts import GREEDY, LOOP, LOOPING, NGRAM


@pytest.mark.parametrize(
    ("family", "layout"),
    [("granite-hybrid", "tp2"), ("nemotron-h", "pp4"), ("mamba2", "tp2 pp2")],
)
def test_ranks_match_one_and_give_the_same_bits_under_any_load(tiny, family, layout):
    with started(tiny(family), speculative_config="none") as one:
        expected, looped = run(one, params=GREEDY), run(one, LOOP, LOOPING)
    with started(tiny(family), layout, speculative_config=NGRAM, max_num_batched_tokens=50) as llm:
        assert_alike(run(llm, params=GREEDY), expected)
        assert_alike(drafted := run(llm, LOOP, LOOPING), looped)
        stats = llm._engine.scheduler.stats
        assert 0 < sum(stats.accepted_tokens) < stats.draft_tokens  # so some were rolled back
        # A prompt that has the reply is scanned with no drafts, up to the reply's checkpoint.
        turn = [LOOP[0] + drafted[0].outputs[0].token_ids]
        resumed = run(llm, turn, PARAMS[1])
        assert resumed[0].num_cached_tokens > len(LOOP[0])

        llm.reset_prefix_cache()
        assert bits(run(llm, turn, PARAMS[1])) == bits(resumed)
        alone = bits(run(llm, prompt, p)[0] for prompt, p in zip(PROMPTS, PARAMS, strict=True))
        others = random_prompts(range(10, 20), seed=1)
        results = run(llm, others + PROMPTS * 2, PARAMS[1:2] * len(others) + PARAMS * 2)
        assert bits(results[len(others) :]) == alone * 2
        assert results[len(others)].num_cached_tokens > 200


def test_those_stages_have_a_state_alone_or_kv_alone_or_neither(tiny):
    loader = ModelLoader(ModelFiles(str(tiny("nemotron-h"))), EngineSettings())
    partition = ModelPartition(loader, ParallelConfig(pipeline=4))
    stages = [loader.outline(partition.unconnected(rank)).model for rank in range(4)]
    kept = {(bool(stage.states), bool(stage.caches)) for stage in stages}
    assert kept == {(True, False), (False, True), (False, False)}


@pytest.mark.parametrize(
    ("family", "changes", "layout", "cause"),
    [
        ("lfm2", {}, "dcp2", "--decode-context-parallel-size .* recurrent state"),
        ("mamba2", {}, "tp7", "3 ranks would share 2 heads of a Mamba-2 group"),
        # Only the last two ranks have too few.
        ("qwen3.5", {"linear_num_value_heads": 2}, "tp3", "2 ranks would share 1 value heads"),
    ],
)
def test_what_cannot_work_is_refused_before_any_rank_starts(
    edited, family, changes, layout, cause, monkeypatch
):
    folder = edited(family=family, **changes)
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(SetupError, match=cause):
        started(folder, layout)
