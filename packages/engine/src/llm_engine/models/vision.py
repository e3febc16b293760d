"""What the image encoders share."""

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llm_engine.backends.contract import Backend

Colour = tuple[float, float, float]


class Preprocessor(msgspec.Struct):
    """The part of preprocessor_config.json that is left for the engine."""

    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)

    def patches(self, pixels: NDArray[np.uint8], size: int) -> NDArray[np.float32]:
        """Cut an image into normalized patches: [patches row by row, colour, size * size]."""
        mean, deviation = np.array([self.image_mean, self.image_std], np.float32)
        values = (pixels * np.float32(1 / 255) - mean) / deviation
        grid = values.reshape(len(pixels) // size, size, -1, size, 3)
        return np.asarray(grid.transpose(0, 2, 4, 1, 3).reshape(-1, 3, size * size), np.float32)


def squares(height: int, width: int, merge: int) -> NDArray[np.int32]:
    """The patches that each token is made of, [tokens, merge * merge]."""
    grid = np.arange(height * width, dtype=np.int32).reshape(-1, merge, width // merge, merge)
    return grid.transpose(0, 2, 1, 3).reshape(-1, merge * merge)


def side_by_side(backend: Backend, states: Tensor, rows: NDArray[np.int32]) -> Tensor:
    """Join the rows of `states` that each row of `rows` names into one."""
    return backend.join([backend.gather(states, backend.upload(column)) for column in rows.T])
