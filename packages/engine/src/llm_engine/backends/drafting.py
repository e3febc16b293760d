"""The part of the op contract that only speculation uses."""

from abc import ABC, abstractmethod

from torch import Tensor

from llm_engine.backends.buffers import Batch, SlotState

# A match's grade is the number of bits in its length, up to this. No match has the grade 0.
BEST_MATCH = 5
# Added to a position, these give the ratio rule noise that the draft's own draw did not use.
COIN_NOISE, RESIDUAL_NOISE = 2**32, 2**33


class DraftOps(ABC):
    """A draft is written after its sequence's tokens, and counted in `state.drafted`.

    `slots` and `ends` are as in a `Batch`.
    """

    @abstractmethod
    def match(self, slots: Tensor, widths: Tensor, least: int, most: int, state: SlotState) -> None:
        """Draft what followed the last `least` to `most` tokens when they came before.

        The longest match wins, and then the latest. `widths[i, grade]` is the draft's length; one
        that runs into the sequence's end goes on in a loop. A row of zeros is skipped.
        """

    @abstractmethod
    def propose(self, chosen: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> None:
        """Add a token from `sample` to each draft. After a -1, a draft grows no more."""

    @abstractmethod
    def append(self, batch: Batch, tokens: int, sequences: int, state: SlotState) -> None:
        """Give each draft token an entry and a `token_id`, after the host's tokens and sequences.

        `batch` has room for the most that there may be. What is left of that becomes spare.
        """

    @abstractmethod
    def successors(self, batch: Batch, state: SlotState) -> Tensor:
        """The token after each of the batch's; 0 for a spare one."""

    @abstractmethod
    def spread(self, logits: Tensor, columns: Tensor) -> Tensor:
        """logits[:, columns], with minus infinity for a column of -1."""

    @abstractmethod
    def weigh(self, logits: Tensor, slots: Tensor, ends: Tensor, state: SlotState) -> Tensor:
        """The fp32 probabilities that `sample` draws from; zeros where it draws nothing."""

    @abstractmethod
    def settle(
        self, chosen: Tensor, p: Tensor, q: Tensor, q_rows: Tensor, batch: Batch, state: SlotState
    ) -> None:
        """Change `chosen` by the ratio rule, for each entry that a draft token x follows.

        It becomes x with probability p(x) / q(x), and otherwise a draw from max(p - q, 0). `p` has
        a row for each entry. A slot's drafts came from the rows of `q` from `q_rows[slot]` on.
        """
