"""Choosing experts, in plain torch."""

import torch
from torch import Tensor

from llm_engine.backends.parameters import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their weights."""
    scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(dim=1)
    keys = scores if routing.bias is None else scores + routing.bias
    groups = keys.unflatten(1, (routing.groups, -1))
    worths = groups.topk(min(1 + routing.is_sigmoid, groups.shape[2])).values.sum(dim=2)
    closed = _best_first(worths)[:, routing.chosen_groups :]
    is_closed = torch.zeros_like(worths, dtype=torch.bool).scatter(1, closed, True)
    keys = groups.masked_fill(is_closed[..., None], -torch.inf).flatten(1)
    ids = _best_first(keys)[:, : routing.chosen]
    weights = scores.gather(1, ids)
    if routing.normalizes:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return ids, weights * routing.factor


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)
