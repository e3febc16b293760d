"""How a model's hidden states become one embedding, as sentence-transformers saves it."""

import json
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llm_proto.errors import SetupError
from llm_proto.model_files import ModelFiles

# By the older keys of a config.
_MODES = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    mode: str
    normalizes: bool = True
    longest: int | None = None  # tokens

    def __call__(self, states: NDArray[np.float32]) -> NDArray[np.float32]:
        """From one sequence's rows."""
        count = len(states)
        if self.mode in ("cls", "lasttoken"):
            vector = states[0 if self.mode == "cls" else -1]
        elif self.mode == "max":
            vector = states.max(axis=0)
        elif self.mode == "weightedmean":
            vector = np.average(states, axis=0, weights=np.arange(1, count + 1))
        else:
            vector = states.sum(axis=0) / (count if self.mode == "mean" else count**0.5)
        if self.normalizes:
            vector = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
        return np.asarray(vector, np.float32)


def saved_pooling(files: ModelFiles) -> Pooling | None:
    if not (path := files.folder / "modules.json").is_file():
        return None
    try:
        modules = {m["type"].rpartition(".")[2]: m["path"] for m in json.loads(path.read_bytes())}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"Cannot read {path}: {error!r}.") from None
    if odd := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise SetupError(f"The sentence-transformers module {min(odd)} is not supported.")
    files.has(name := f"{modules.get('Pooling', '1_Pooling')}/config.json")
    config = files.read_json(name)
    modes = config.get("pooling_mode") or [
        mode for key, mode in _MODES.items() if config.get(f"pooling_mode_{key}")
    ]
    modes = modes if isinstance(modes, list) else [modes]
    if len(modes) != 1 or modes[0] not in _MODES.values():
        raise SetupError(f"{name} must name one of these poolings: {', '.join(_MODES.values())}.")
    longest = files.read_json("sentence_bert_config.json").get("max_seq_length")
    longest = longest or files.read_json("tokenizer_config.json").get("model_max_length")
    return Pooling(modes[0], "Normalize" in modules, int(longest) if longest else None)
