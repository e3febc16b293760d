"""The part of a backend that only speculation uses."""

from llm_engine.backends.ops import drafts
from llm_engine.backends.ops.drafts import BEST_MATCH, COIN_NOISE, RESIDUAL_NOISE
from llm_engine.backends.ops.registry import OpSet

__all__ = ["BEST_MATCH", "COIN_NOISE", "RESIDUAL_NOISE", "DraftOps"]  # what a backend needs


class DraftOps(OpSet):
    """A backend's ops for speculation. `ops/drafts.py` has their contracts."""

    op_owner = "drafting"

    match = drafts.match.abstract
    propose = drafts.propose.abstract
    append = drafts.append.abstract
    successors = drafts.successors.abstract
    spread = drafts.spread.abstract
    weigh = drafts.weigh.abstract
    settle = drafts.settle.abstract
