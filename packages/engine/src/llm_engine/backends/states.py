"""Recurrent states as ops take them: where they lie in the pool, and what a step does to them.

A scan op folds a sequence's tokens into its state one by one, in float32. Prefill, decode and
verification call the same update, so a state's bits depend on its tokens alone. For each entry
whose `Scan.COUNT` is not 0, the op does this:

1. It reads the state from `Scan.SOURCE`.
2. It replays the drafts that the last step accepted, from the first rows of the log.
3. It takes the entry's own rows, and stores the state as the live one.
4. It takes the draft rows, without storing the state, and logs their inputs.

During 2 and 3 it copies the state to each checkpoint whose turn it is.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

# Floats. A page, a layer's state and a row of its log each begin at a multiple of this.
GRAIN = 128
# A slot's rows in `pages`: its live state, the checkpoint that it resumes from, and those to write.
LIVE, RESUMED, FIRST_CHECKPOINT, LANES = 0, 1, 2, 6


class Scan(IntEnum):
    """The columns of `scans`. csrc/ops/scan.h has the same numbers."""

    LIVE = 0  # the row of `pages` that has the live state, and the log after it
    SOURCE = 1  # the row to read the state from; -1 is a state of zeros
    REPLAYED = 2
    ROW = 3  # the first of its own
    COUNT = 4  # 0 for a draft's entry or a spare one, whose other columns mean nothing
    DRAFT_ROW = 5
    DRAFTS = 6
    # And the next three. If column STOPS + i has n > 0, the state after n replayed and own tokens
    # also goes to the row LIVE + FIRST_CHECKPOINT + i.
    STOPS = 7


SCAN_COLUMNS = Scan.STOPS + LANES - FIRST_CHECKPOINT


class StateShape(NamedTuple):
    """The floats that one op keeps for a sequence. Their order is the backend's own."""

    size: int
    logged: int  # for each draft token: the inputs that the update needs


@dataclass(frozen=True)
class LayerState:
    """One op's part of every sequence's state.

    Float i of the state in row r is `memory[pages[r, i // page], i % page]`, where `page` is the
    width of `memory`. What is not yet written may hold any bytes.
    """

    memory: Tensor  # float32 [pages, page]: the whole KV pool
    pages: Tensor  # int32 [slots * LANES, pages of a live state]
    scans: Tensor  # int32 [entries, SCAN_COLUMNS], filled by `plan_scans`
    offset: int  # of its first float
    log_offset: int  # of the first draft's logged inputs
    log_stride: int  # from one draft's to the next; 0 if the engine never drafts
