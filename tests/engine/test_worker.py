"""A worker's parts that need no socket."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from llm_engine import LLM, SamplingParams
from llm_engine.parallel.placement import place, share_of
from llm_engine.worker.loop import EngineLoop
from llm_engine.worker.watchdog import Watchdog
from llm_proto import wire
from llm_proto.errors import InvalidRequest, SetupError
from llm_proto.media import Media
from llm_proto.request import Request
from llm_proto.settings import EngineSettings
from llm_proto.transport import codec
from tests.damage import damage, seeded
from tests.models import EOS


def test_a_request_goes_on_from_any_token_with_the_same_bits(tiny):
    engine = LLM(tiny(), enable_prefix_caching=False)._engine
    penalties = {"frequency_penalty": 0.7, "presence_penalty": 0.5, "repetition_penalty": 1.4}
    params = SamplingParams(
        seed=5, max_tokens=60, min_tokens=40, logit_bias={EOS: 6}, logprobs=2, **penalties
    )
    request = Request(1, np.int32([3, 4, 5]), params, (EOS,))

    def rest(output):
        engine.add(replace(request, output=np.int32(output)))
        steps = [engine.step() for _ in itertools.takewhile(lambda _: engine.busy, range(99))]
        tokens = [token for step in filter(None, steps) for token in step]
        return [(t.id, t.finish, t.step.logprobs.top[t.row].tolist()) for t in tokens]

    whole = rest([])
    assert (40 < len(whole) < 60, whole[-1][0]) == (True, EOS)
    for count in range(1, len(whole)):
        assert rest([token for token, *_ in whole[:count]]) == whole[count:]


@pytest.mark.parametrize(("family", "runner"), [("bert", "pooling"), ("qwen2-vl", "generate")])
def test_whatever_passes_the_check_runs_to_its_end(tiny, family, runner):
    """On models that embed or take images. A failure in a step would end the whole worker."""
    engine = LLM(tiny(family), runner=runner, max_model_len=64, enforce_eager=True)._engine
    loop, images, ended = EngineLoop(engine, 9), (), []
    if (encoder := engine.executor.model.images) is not None:
        side = encoder.patch * encoder.merge
        images = (Media.of("image", np.zeros((2 * side, side, 3), np.uint8), 3, 2),)
    request = Request(1, np.arange(20), SamplingParams(max_tokens=2), media=images)
    submit = wire.encode_submit([request])

    @seeded(300)
    def check(random):
        try:
            (own, *_) = wire.decode_submit(codec.parse(type(submit), damage(random, submit)))
            loop.engine.check(own := replace(own, adapter=None, grammar=None))
        except (codec.ProtocolError, InvalidRequest):
            return
        engine.add(own)
        while engine.busy:
            ended.extend(token for token in engine.step() or () if token.finish)

    check()
    stats = engine.scheduler.stats
    assert (len(ended) > 50, stats.free_blocks) == (True, stats.total_blocks)


@pytest.mark.parametrize(("predicted", "limit"), [(0.1, 30), (20, 200), (None, 300)])
def test_a_step_stalls_after_the_longer_of_two_limits(predicted, limit):
    watchdog = Watchdog(30)
    assert not any(watchdog.is_stalled(1, None, predicted) for _ in range(999))  # idle
    assert not any(watchdog.is_stalled(1, i // limit, predicted) for i in range(999))
    assert [watchdog.is_stalled(1, -1, predicted) for _ in range(999)].index(True) == limit + 1


def test_cores_are_shared_out_whole():
    cores = [{i, i + 5} for i in range(5)]
    assert [share_of(cores, rank, 2) for rank in range(2)] == [{0, 1, 5, 6}, {2, 3, 4, 7, 8, 9}]
    assert share_of(cores, 6, 8) == {1, 6}


def test_each_replica_gets_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    settings = EngineSettings(device="cuda:2")
    assert [place(settings, rank, 2).device for rank in range(2)] == ["cuda:2", "cuda:3"]
    with pytest.raises(SetupError, match="needs cuda:4, and there are 4"):
        place(settings, 2, 3)
