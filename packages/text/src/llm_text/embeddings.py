"""What the APIs for embeddings share."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from llm_proto.errors import InvalidRequest
from llm_proto.sampling import SamplingParams


def embedding_params(
    truncate: int | None, side: Literal["left", "right"] = "right"
) -> SamplingParams:
    return SamplingParams(max_tokens=1, truncate_prompt_tokens=truncate, truncation_side=side)


def shortened(vector: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    """Its first dimensions. One that had length 1 has it again."""
    if dimensions is None or dimensions == len(vector):
        return vector
    if not 0 < dimensions < len(vector):
        raise InvalidRequest(
            f"dimensions: it must be from 1 to the model's {len(vector):,}.", "dimensions"
        )
    start = vector[:dimensions]
    is_unit = abs(np.linalg.norm(vector) - 1) < 1e-4
    return start / np.maximum(np.linalg.norm(start), np.float32(1e-12)) if is_unit else start
