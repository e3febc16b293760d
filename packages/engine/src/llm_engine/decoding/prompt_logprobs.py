"""Scores prompt tokens a few rows at a time, so that a long prompt's logits never exist at once."""

from collections.abc import Callable

from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.layers.basic import Linear
from llm_engine.scheduling.output import PromptSpan
from llm_proto.step import Logprobs

SLICE_ROWS = 48


def score_span(
    backend: Backend, head: Linear, hidden: Tensor, span: PromptSpan
) -> Callable[[], Logprobs]:
    """Queue the logprobs of a span's tokens, and return a function that waits for them."""
    targets, rows = backend.upload(span.targets), hidden[span.row : span.row + len(span.targets)]
    parts = [slice(i, i + SLICE_ROWS) for i in range(0, len(targets), SLICE_ROWS)]
    slices = [
        backend.download(backend.logprobs(head(rows[part]), targets[part], span.width))
        for part in parts
    ]
    return lambda: Logprobs.join([Logprobs(*wait()) for wait in slices])
