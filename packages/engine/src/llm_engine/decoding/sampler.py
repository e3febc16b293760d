"""Keeps the sequences' tokens and sampling parameters on the device."""

from collections.abc import Sequence

import numpy as np
import torch

from llm_engine.backends.buffers import SlotState
from llm_engine.backends.contract import Backend
from llm_engine.scheduling.output import NewRequestData
from llm_proto.request import MAX_STOP_IDS, Request
from llm_proto.sampling import MAX_LOGIT_BIAS

# The fields of `SlotState` that are copies of those of `SamplingParams`.
_FLOATS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


def allocate_state(backend: Backend, slots: int, max_model_len: int) -> SlotState:
    """Allocate the device's state for so many slots."""
    counts = ("lengths", "computed", "prompt_lengths", "min_lengths", "top_k")
    of_drafts = ("drafted", "grades", "draft_entries")
    return SlotState(
        tokens=backend.zeros(slots, max_model_len, dtype=torch.int32),
        seed=backend.zeros(slots, dtype=torch.int64),
        stop_ids=backend.zeros(slots, MAX_STOP_IDS, dtype=torch.int32),
        bias_ids=backend.zeros(slots, MAX_LOGIT_BIAS, dtype=torch.int32),
        bias_values=backend.zeros(slots, MAX_LOGIT_BIAS, dtype=torch.float32),
        **{name: backend.zeros(slots, dtype=torch.int32) for name in counts + of_drafts},
        **{name: backend.zeros(slots, dtype=torch.float32) for name in _FLOATS},
    )


def load_arrivals(
    backend: Backend, state: SlotState, arrivals: Sequence[NewRequestData], samples: bool = True
) -> None:
    """Write the slots of sequences that arrive, with one upload for each column."""
    columns = {
        "lengths": np.array([len(arrival.tokens) for arrival in arrivals], np.int32),
        "computed": np.array([arrival.computed for arrival in arrivals], np.int32),
        **(_sampling_columns([arrival.request for arrival in arrivals]) if samples else {}),
    }
    slots = np.array([arrival.slot for arrival in arrivals])
    for name, values in columns.items():
        backend.write(getattr(state, name), values, slots)
    for arrival in arrivals:
        backend.write(state.tokens[arrival.slot, : len(arrival.tokens)], arrival.tokens)


def _sampling_columns(requests: Sequence[Request]) -> dict[str, np.ndarray]:
    params = [request.params for request in requests]
    biases = [p.logit_bias or {} for p in params]
    prompt_lengths = np.array([len(request.prompt) for request in requests], np.int32)
    # A `GrammarState` has its own rule for a minimum that its constraint cannot meet.
    least = [0 if request.is_guided else request.params.min_tokens for request in requests]
    return {
        "prompt_lengths": prompt_lengths,
        "min_lengths": prompt_lengths + np.array(least, np.int32),
        "seed": np.array([p.seed or 0 for p in params], np.int64),
        "top_k": np.array([p.top_k for p in params], np.int32),
        "stop_ids": _padded([r.stop_token_ids for r in requests], MAX_STOP_IDS, np.int32),
        "bias_ids": _padded([list(bias) for bias in biases], MAX_LOGIT_BIAS, np.int32),
        "bias_values": _padded([list(b.values()) for b in biases], MAX_LOGIT_BIAS, np.float32),
        **{name: np.array([getattr(p, name) for p in params], np.float32) for name in _FLOATS},
    }


def _padded(rows: Sequence[Sequence[float]], width: int, dtype: type) -> np.ndarray:
    table: np.ndarray = np.full((len(rows), width), -1, dtype)
    for into, row in zip(table, rows, strict=True):
        into[: len(row)] = row
    return table
