"""What the image encoders share."""

from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from llm_engine.backends.buffers import AttentionShape
from llm_engine.backends.contract import Backend
from llm_engine.layers.attention import Attention
from llm_engine.layers.basic import Linear
from llm_engine.layers.rotary import Positive
from llm_engine.models.tensors import join
from llm_engine.models.weights import Weights

Colour = tuple[float, float, float]
_HEAD_UNIT = 16  # every backend takes heads of a multiple of this


class Preprocessor(msgspec.Struct, frozen=True):
    """The part of preprocessor_config.json that is left for the engine."""

    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)

    def patches(self, pixels: NDArray[np.uint8], size: int) -> NDArray[np.float32]:
        """Cut an image into normalized patches: [patches row by row, colour, size * size]."""
        mean, deviation = np.array([self.image_mean, self.image_std], np.float32)
        values = (pixels * np.float32(1 / 255) - mean) / deviation
        grid = values.reshape(len(pixels) // size, size, -1, size, 3)
        return np.asarray(grid.transpose(0, 2, 4, 1, 3).reshape(-1, 3, size * size), np.float32)


class AxialRope(msgspec.Struct):
    """The `rope_parameters` of an image encoder."""

    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive | None = None


def places_of(height: int, width: int) -> NDArray[np.int32]:
    """The row and the column of each patch, [patches row by row, 2]."""
    return np.stack(np.divmod(np.arange(height * width, dtype=np.int32), width), axis=1)


def axial_angles(places: NDArray[np.int32], head_size: int, theta: float) -> NDArray[np.float32]:
    """The patches' `Batch.angles`. Half of the frequencies go by each of a place's two numbers."""
    half = head_size // 2
    angles = (places[..., None] / theta ** (np.arange(0, half, 2) / half)).reshape(-1, half)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)


def squares(height: int, width: int, merge: int) -> NDArray[np.int32]:
    """The patches that each token is made of, [tokens, merge * merge]."""
    grid = np.arange(height * width, dtype=np.int32).reshape(-1, merge, width // merge, merge)
    return grid.transpose(0, 2, 1, 3).reshape(-1, merge * merge)


def activations(backend: Backend, patches: NDArray[np.float32]) -> Tensor:
    """Upload patches as the input of a layer, with a row for each."""
    return backend.join([backend.upload(patches.reshape(len(patches), -1))])


def side_by_side(backend: Backend, states: Tensor, rows: NDArray[np.int32]) -> Tensor:
    """Join the rows of `states` that each row of `rows` names into one."""
    return backend.join([backend.gather(states, backend.upload(column)) for column in rows.T])


def summed(backend: Backend, states: Tensor, rows: NDArray[np.int32]) -> Tensor:
    """Add up the rows of `states` that each row of `rows` names, as a residual stream."""
    parts = (backend.gather(states, backend.upload(column)) for column in rows.T)
    total = backend.join([next(parts)], is_residual=True)
    for part in parts:
        backend.add(total, part)
    return total


def padded_shape(heads: int, kv_heads: int, size: int, scale: float) -> AttentionShape:
    """The shape of attention whose heads of this size are padded with zeros."""
    return AttentionShape(heads, kv_heads, -(-size // _HEAD_UNIT) * _HEAD_UNIT, scale)


def padded(tensor: Tensor, size: int) -> Tensor:
    """The tensor with each head of this size, along its first dimension, as in `padded_shape`."""
    heads = tensor.movedim(0, -1).unflatten(-1, (-1, size))
    return functional.pad(heads, (0, -size % _HEAD_UNIT)).flatten(-2).movedim(-1, 0).contiguous()


def padded_attention(
    weights: Weights, shape: AttentionShape, size: int, qkv: tuple[str, ...], output: str
) -> Attention:
    """Build attention with biases and padded heads, on `size` features, from the named modules."""
    backend, head, rows = weights.backend, size // shape.heads, 3 * size // len(qkv)
    weight = join([padded(weights.read(f"{name}.weight", rows, size), head) for name in qkv])
    bias = join([padded(weights.read(f"{name}.bias", rows), head) for name in qkv])
    last = padded(weights.read(f"{output}.weight", size, size).T, head).T.contiguous()
    layers = (
        Linear(backend, weight, bias),
        Linear(backend, last, weights.read(f"{output}.bias", size)),
    )
    return Attention(backend, 0, shape, *layers)
