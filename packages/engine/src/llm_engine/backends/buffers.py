"""The tensors that ops share: the step's batch, the sequences' state and the KV cache."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from llm_engine.backends.states import LayerState

_BY_TOKEN = (
    *("token_ids", "positions", "token_slots", "features", "embeddings"),
    *("image_states", "image_rows", "deepstack", "offsets", "angles", "last_seen", "position_ids"),
)


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of an attention layer, and the positions that its cache keeps."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    # A query sees this many keys, its own included. With `Batch.key_counts` it sees as far ahead.
    window: int | None = None
    latent: int = 0  # if set, all heads share one key, whose first so many elements are the value
    # Its cache keeps position p only if p % shards == shard, and then as position p // shards.
    shards: int = 1
    shard: int = 0
    v_head_size: int = 0  # if values have another size than keys
    soft_cap: float = 0.0  # if set, a scaled score s becomes soft_cap * tanh(s / soft_cap)
    is_chunked: bool = False  # its windows do not slide, but begin at each multiple of `window`
    sees_ahead: bool = False  # whether it heeds `Batch.last_seen`

    @property
    def value_size(self) -> int:
        return self.latent or self.v_head_size or self.head_size

    @property
    def width(self) -> int:
        """The elements that its cache keeps of each token."""
        return self.head_size if self.latent else self.kv_heads * (self.head_size + self.value_size)

    @property
    def is_plain(self) -> bool:
        """Whether a backend can run it without `Backend.has_attention_variants`."""
        is_narrow = self.v_head_size not in (0, self.head_size)
        return not (is_narrow or self.soft_cap or self.is_chunked or self.sees_ahead)


@dataclass(frozen=True)
class LayerCache:
    """One layer's part of the KV pool, as ops take it."""

    shape: AttentionShape
    block_size: int
    blocks: Tensor  # [blocks, elements]; the layout within a block is the backend's own
    block_table: Tensor  # [slots, blocks of a sequence], of this layer's group
    # float32 [key or value, kv_heads]. An 8-bit cache keeps each entry divided by its head's scale.
    scales: Tensor | None = None
    # float32 [heads]: the score of one more key that every query sees, and whose value is zeros.
    # It is neither scaled nor capped. Shard 0 has that key.
    sinks: Tensor | None = None
    # float32 [heads, 2 * reach + 1]: added to a score after its scale and any cap. The column is
    # reach plus the key's position less the query's. Keys that are farther take the nearest column.
    position_bias: Tensor | None = None


class Latent(NamedTuple):
    """The queries or the keys of latent attention."""

    latents: Tensor  # for each head of a query; a key has one
    # What is to be rotated, in pairs of neighbours. A query's head may have more before that.
    rotary: Tensor


@dataclass(frozen=True)
class Batch:
    """The inputs of a step, as a flat list of tokens with no gaps. Indices are int32.

    An entry is a run of one sequence's tokens, and gets one row of logits. Each sequence has one,
    and after all of those comes one more for each draft token. So verifying looks like decoding.

    There may be rows to spare, beyond `sizes`. Such an entry has no tokens and an end of 0, and
    such a token has the slot -1.
    """

    # From the host, and from `DraftOps.append`.
    sizes: Tensor  # [2]: tokens and entries in this step
    slots: Tensor  # [entries]
    starts: Tensor  # [entries + 1]: entry i has the rows from starts[i] to starts[i + 1]
    ends: Tensor  # [entries]: the position after its last token, less its sequence's `computed`
    # Filled by `prepare`.
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    token_slots: Tensor  # [tokens]
    last_rows: Tensor  # [entries]
    caches: tuple[LayerCache, ...] = ()  # the layers' KV
    # The decoder copies the inputs of these layers to `features`, side by side. The layer after the
    # last stands for the final hidden state.
    taps: tuple[int, ...] = ()
    features: Tensor | None = None  # [tokens, taps * hidden size]
    singles: bool = False  # no entry ever has more than one token
    key_counts: Tensor | None = None  # [slots]: if given, tokens see both ways, among so many keys
    encoder_lengths: Tensor | None = None  # [slots]: the keys that cross-attention has
    adapters: Tensor | None = None  # [slots]: each one's LoRA adapter, or -1
    # Where `image_rows` has a token's own number and not -1, its row here replaces its embedding.
    # They carry media of every modality. Plugins read them under these names.
    image_states: Tensor | None = None  # [tokens, hidden size]
    image_rows: Tensor | None = None  # [tokens]
    # For `Backend.angles`: along each axis, a token is at its position plus both of these.
    shifts: Tensor | None = None  # [slots]
    offsets: Tensor | None = None  # [tokens, axes]
    angles: Tensor | None = None  # [tokens, rotary size]: used in place of a table's rows
    states: tuple[LayerState, ...] = ()  # the layers' recurrent states
    embeddings: Tensor | None = None  # [tokens, hidden size]: the first layer's inputs, if kept
    # [tokens]: where attention `sees_ahead`, a token sees up to this position if that is later than
    # its own. It is one of this step's, and the tokens between see at least as far.
    last_seen: Tensor | None = None
    # [tokens, layers * hidden size]: what the first layers add after themselves; zeros for text.
    deepstack: Tensor | None = None
    position_ids: Tensor | None = None  # [tokens]: as `Model.position_ids` gives them
    first_rows: Tensor | None = None  # [entries]: if given, only these rows' results are read

    @property
    def by_token(self) -> dict[str, Tensor]:
        """The tensors that have a row for each token."""
        return {name: t for name in _BY_TOKEN if (t := getattr(self, name)) is not None}

    def first(self, tokens: int, entries: int) -> "Batch":
        """Returns views of the rows in use."""
        views: dict[str, Any] = {name: t[:tokens] for name, t in self.by_token.items()}
        return replace(
            self,
            slots=self.slots[:entries],
            starts=self.starts[: entries + 1],
            ends=self.ends[:entries],
            last_rows=self.last_rows[:entries],
            first_rows=None if self.first_rows is None else self.first_rows[:entries],
            **views,
        )


@dataclass(frozen=True)
class SlotState:
    """What the device knows of each running sequence. The first dimension is the slot."""

    # These advance on the device, so that a step can be queued before the last one's tokens are in.
    tokens: Tensor  # int32 [slots, max_model_len]: prompt and output, and then drafts
    lengths: Tensor  # int32: of prompt and output
    computed: Tensor  # int32: tokens whose KV was written before this step
    drafted: Tensor  # int32: draft tokens in this step
    grades: Tensor  # int32: how good the drafter thinks that they are
    draft_entries: Tensor  # int32: the batch's entry of the first of them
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
