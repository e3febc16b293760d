"""The tensors that ops share: the step's batch, the sequences' state and the KV cache."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class AttentionShape:
    """What a layer tells the runtime about its attention and the state that it keeps."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # a query sees this many keys, its own included


@dataclass(frozen=True)
class LayerCache:
    shape: AttentionShape
    block_size: int
    blocks: Tensor  # [blocks, elements]; the layout within a block is the backend's own
    block_table: Tensor  # [slots, blocks of a sequence], of this layer's group


@dataclass(frozen=True)
class Batch:
    """One step, as a flat list of tokens with no gaps. Every tensor is int32.

    A graph may have rows to spare. Beyond `sizes`, the host's tensors hold zeros.
    """

    # From the host.
    sizes: Tensor  # [2]: tokens and sequences in this step
    slots: Tensor  # [sequences]
    starts: Tensor  # [sequences + 1]: sequence i has the rows from starts[i] to starts[i + 1]
    # Filled by `prepare`.
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    token_slots: Tensor  # [tokens]
    last_rows: Tensor  # [sequences]
    caches: tuple[LayerCache, ...] = ()  # one for each layer

    def first(self, tokens: int, sequences: int) -> "Batch":
        """Views of the rows in use."""
        return replace(
            self,
            slots=self.slots[:sequences],
            starts=self.starts[: sequences + 1],
            token_ids=self.token_ids[:tokens],
            positions=self.positions[:tokens],
            token_slots=self.token_slots[:tokens],
            last_rows=self.last_rows[:sequences],
        )


@dataclass(frozen=True)
class SlotState:
    """What the device knows of each running sequence. The first dimension is the slot."""

    # These advance on the device, so that a step can be queued before the last one's tokens are in.
    tokens: Tensor  # int32 [slots, max_model_len]: prompt and output
    lengths: Tensor  # int32: entries of `tokens`
    computed: Tensor  # int32: tokens whose KV is written
    # These are set when a sequence arrives.
    prompt_lengths: Tensor  # int32
    min_lengths: Tensor  # int32: below this length, `stop_ids` cannot be chosen
    seed: Tensor  # int64
    top_k: Tensor  # int32; off unless positive
    temperature: Tensor  # float32, as are the next five
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    stop_ids: Tensor  # int32 [slots, most], padded with -1
    bias_ids: Tensor  # int32 [slots, most], padded with -1
    bias_values: Tensor  # float32 [slots, most]
