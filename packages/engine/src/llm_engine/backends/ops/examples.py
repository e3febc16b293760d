"""Seeded inputs for the ops' examples, with which tests compare each kernel and its reference."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch, LayerCache, SlotState
from llm_engine.backends.parameters import Activation, Matrix


class ExampleSequence(NamedTuple):
    """A sequence in the examples' step."""

    computed: int  # tokens before the step
    new: int
    drafts: int  # for the examples that ask for them

    @property
    def length(self) -> int:
        return self.computed + self.new


# By slot: a decode past a block's end, a prefill, and a short decode.
SEQUENCES = ExampleSequence(17, 1, 3), ExampleSequence(0, 5, 0), ExampleSequence(3, 1, 2)
POSITIONS = 32
VOCAB = 77
_BLOCK = 16


class Allocator(Protocol):
    """The part of `Backend` that puts an example's inputs on its device."""

    device: torch.device
    dtype: torch.dtype
    activation_dtype: torch.dtype

    def pack(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> Matrix: ...
    def arrange(self, weight: Tensor, activation: Activation) -> Tensor: ...
    def allocate_kv(self, shape: AttentionShape, blocks: int, block_size: int) -> Tensor: ...
    def synchronize(self) -> None: ...


class ExampleInputs:
    """Makes the inputs of a step that has some of `SEQUENCES`.

    Values are drawn for all sequences and then selected, so a sequence gets the same ones alone and
    in a batch, on every backend.
    """

    def __init__(self, backend: Allocator, slots: Sequence[int]) -> None:
        self.backend, self.slots = backend, list(slots)
        self.sequences = [SEQUENCES[slot] for slot in slots]
        self._generator = torch.Generator().manual_seed(0)
        # Few distinct tokens, so that they repeat.
        self.tokens = torch.randint(1, 4, (len(SEQUENCES), POSITIONS), generator=self._generator)

    def put(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a tensor to the device."""
        return tensor.to(self.backend.device, dtype or tensor.dtype, copy=True)

    def read(self, tensor: Tensor) -> Tensor:
        """Copies a tensor to the host, once the queued ops have run."""
        self.backend.synchronize()
        return tensor.to("cpu", copy=True)

    def ints(self, values: Iterable[object]) -> Tensor:
        return self.put(torch.tensor(list(values), dtype=torch.int32))

    def random(self, *shape: int, scale: float = 1) -> Tensor:
        """Returns float32 values on the host, which bfloat16 holds exactly."""
        return (torch.randn(shape, generator=self._generator) * scale).bfloat16().float()

    def per_token(self, width: int, dtype: torch.dtype | None = None, past: bool = False) -> Tensor:
        """Returns activations with a row for each token of `batch(past)`."""
        rows = self.random(len(SEQUENCES), POSITIONS, width)[self._places(past)]
        return self.put(rows, dtype or self.backend.activation_dtype)

    def per_sequence(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Returns activations with a row for each sequence."""
        rows = self.random(len(SEQUENCES), width)[self.slots]
        return self.put(rows, dtype or self.backend.activation_dtype)

    def matrix(self, *shape: int, activation: Activation = Activation.NONE) -> Matrix:
        return self.backend.pack(self.random(*shape, scale=shape[-1] ** -0.5), None, activation)

    def rotary(self, size: int) -> Tensor:
        angles = self.random(POSITIONS, size // 2, scale=3)
        return self.put(torch.cat([angles.cos(), angles.sin()], dim=1))

    def cache(self, shape: AttentionShape) -> LayerCache:
        """Returns scattered blocks that are all NaN, so that a stray read shows."""
        count = len(SEQUENCES) * POSITIONS // _BLOCK
        table = torch.randperm(count, generator=self._generator).view(len(SEQUENCES), -1).int()
        blocks = self.backend.allocate_kv(shape, count, _BLOCK)
        blocks.view(torch.uint8).fill_(255)  # in every type of cache
        return LayerCache(shape, _BLOCK, self.put(blocks), self.put(table))

    def batch(self, past: bool = False, has_room: bool = False) -> Batch:
        """Returns the step's batch, filled in, with room for the drafts if asked.

        The `past` batch is an earlier step that has all of the tokens, to fill caches with.
        """
        slots, positions = self._places(past)
        counts = [each.length if past else each.new for each in self.sequences]
        starts = [0, *itertools.accumulate(counts)]
        spare = [0] * sum(each.drafts for each in self.sequences if has_room)
        return Batch(
            sizes=self.ints([len(slots), len(counts)]),
            slots=self.ints(self.slots + spare),
            starts=self.ints(starts + spare),
            ends=self.ints(counts + spare),
            token_ids=self.ints(self.tokens[slots, positions].tolist() + spare),
            positions=self.ints(positions + spare),
            token_slots=self.ints(slots + spare),
            last_rows=self.ints([start - 1 for start in starts[1:]] + spare),
        )

    def state(self, has_drafts: bool = False) -> SlotState:
        """Returns the state before the step. Each slot samples in another way."""

        def floats(*values: object) -> Tensor:
            return self.put(torch.tensor(values, dtype=torch.float32))

        return SlotState(
            tokens=self.put(self.tokens.int()),
            lengths=self.ints(each.length for each in SEQUENCES),
            computed=self.ints(each.computed for each in SEQUENCES),
            drafted=self.ints(each.drafts * has_drafts for each in SEQUENCES),
            grades=self.ints([2, 0, 1]),
            draft_entries=self.ints([0, 0, 0]),
            prompt_lengths=self.ints([10, 5, 2]),
            min_lengths=self.ints([0, 25, 0]),
            seed=self.put(torch.tensor([7, 8, 9])),
            top_k=self.ints([0, 0, 9]),
            temperature=floats(1.5, 0, 1),
            top_p=floats(0.8, 1, 1),
            min_p=floats(0, 0, 0.05),
            repetition_penalty=floats(1.3, 1, 1),
            frequency_penalty=floats(0.1, 0, 0),
            presence_penalty=floats(0, 0, 0.5),
            stop_ids=self.ints([[-1], [5], [-1]]),
            bias_ids=self.ints([[-1], [5], [6]]),
            bias_values=floats([0], [9], [2]),
        )

    def of_slots(self, *tensors: Tensor) -> list[Tensor]:
        """Returns the rows of the step's sequences, from tensors that have one for each slot."""
        return [self.read(tensor)[self.slots] for tensor in tensors]

    def _places(self, past: bool) -> tuple[list[int], list[int]]:
        """Returns the slot and the position of each token."""
        runs = [range(0 if past else each.computed, each.length) for each in self.sequences]
        slots = [slot for slot, run in zip(self.slots, runs, strict=True) for _ in run]
        return slots, [*itertools.chain(*runs)]
