"""Requests of the worker's own, which show the step-cost model how fast the device is."""

import itertools

import numpy as np

from llm_engine.engine import Engine
from llm_proto.request import Request
from llm_proto.sampling import SamplingParams

_FIRST_ID = 2**63  # far above any gateway's
# How many requests at once, with how many tokens in and out.
_SHAPES = ((1, 2, 8), (1, 24, 2), (1, 96, 2), (1, 384, 4), (4, 2, 4), (16, 2, 3), (1, 40, 8))


class CostCalibrator:
    """Runs synthetic requests, so that the step-cost model has times before real ones come."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ids = itertools.count(_FIRST_ID)

    def calibrate(self) -> None:
        """Run steps of many shapes. The engine must be idle."""
        for shape in _SHAPES:
            self.add(*shape)
            while self._engine.busy:
                self._engine.step()
        self._engine.scheduler.kv_cache.pool.forget()

    def add(self, count: int = 1, length: int = 8, output: int = 6) -> None:
        """Queue `count` requests, each with `length` tokens in and `output` out."""
        limits = self._engine.limits
        length = min(length, limits.max_model_len - 1, limits.pool_tokens - 1)
        item = encoder.blank(1) if (encoder := self._engine.input_encoder) else None
        for number in itertools.islice(self._ids, count):
            prompt = np.random.default_rng(number).integers(limits.vocab_size, size=length)
            params = SamplingParams(max_tokens=output, seed=0)
            self._engine.add(Request(number, prompt.astype(np.int32), params, encoder_input=item))
