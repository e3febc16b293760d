"""How a family stores and builds its multi-token prediction (MTP) head."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llm_engine.layers.basic import AddNorm
from llm_engine.layers.decoder import Block
from llm_engine.models.weights import Weights


class MtpLayout(NamedTuple):
    """The modules of a family's MTP head. The default names are DeepSeek's.

    The builders get the weights under `prefix`, and the other names are under it too.
    """

    prefix: str
    norm: Callable[[Weights, str], AddNorm]  # builds the family's norm of that name
    blocks: Callable[[Weights], Sequence[Block]]
    embedding_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    projection: str = "eh_proj"
    final_norm: str = "shared_head.norm"
    is_hidden_first: bool = False  # in the projection's input
