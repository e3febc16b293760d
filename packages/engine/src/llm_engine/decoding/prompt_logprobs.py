"""Scores prompt tokens a few rows at a time, so that a long prompt's logits never exist at once."""

import torch
from torch import Tensor

from llm_engine.backends.contract import Backend
from llm_engine.layers.basic import Linear
from llm_engine.scheduling.plan import PromptSpan

SLICE_ROWS = 48


def score_span(backend: Backend, head: Linear, hidden: Tensor, span: PromptSpan) -> list[Tensor]:
    """The columns of the span's `Logprobs`."""
    targets = backend.upload(span.targets.copy())
    rows = hidden[span.row : span.row + len(targets)]
    slices = [
        backend.logprobs(head(some_rows), some_targets, span.width)
        for some_rows, some_targets in zip(
            rows.split(SLICE_ROWS), targets.split(SLICE_ROWS), strict=True
        )
    ]
    return [torch.cat(column) for column in zip(*slices, strict=True)]
