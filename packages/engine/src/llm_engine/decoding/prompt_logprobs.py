"""Scores prompt tokens a few rows at a time, so that a long prompt's logits never exist at once."""

from collections.abc import Callable

from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.layers.basic import Linear
from llm_engine.scheduling.plan import PromptSpan
from llm_proto.step import Logprobs

SLICE_ROWS = 48


def score_span(
    backend: Backend, head: Linear, hidden: Tensor, span: PromptSpan
) -> Callable[[], Logprobs]:
    """Returns a function that waits for the scores."""
    targets = backend.upload(span.targets).split(SLICE_ROWS)
    rows = hidden[span.row : span.row + len(span.targets)].split(SLICE_ROWS)
    slices = [
        backend.download(backend.logprobs(head(some_rows), some_targets, span.width))
        for some_rows, some_targets in zip(rows, targets, strict=True)
    ]
    return lambda: Logprobs.join([Logprobs(*wait()) for wait in slices])
