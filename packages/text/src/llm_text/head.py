"""Turns the logits of a model's head into a score, or into its classes' probabilities."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_proto.errors import SetupError
from llm_proto.hub.head_config import ENCODERS, HeadConfig
from llm_proto.hub.model_files import ModelFiles
from llm_proto.request import Tokens
from llm_text.embeddings import Vector

Numbers = NDArray[np.float64]


def _sigmoid(logits: Numbers) -> Numbers:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def _softmax(logits: Numbers) -> Numbers:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


_ACTIVATIONS: dict[str, Callable[[Numbers], Numbers]] = {  # by their classes in torch.nn
    "Identity": lambda logits: logits,
    "ReLU": lambda logits: np.maximum(logits, 0),
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
}


class Classification(NamedTuple):
    """The likeliest label, and a number for each."""

    label: str
    probs: list[float]


class HeadProcessor:
    """Scores as sentence-transformers' CrossEncoder does, and classifies as transformers does."""

    def __init__(self, head: HeadConfig, files: ModelFiles) -> None:
        self._labels = head.labels
        name = head.activation if head.activation and head.task == "score" else "Sigmoid"
        if name not in _ACTIVATIONS:
            raise SetupError(
                f"The activation {name} that is saved with this cross-encoder is not supported. "
                f"These are: {', '.join(_ACTIVATIONS)}."
            )
        self._for_score = _ACTIVATIONS[name]
        is_each = head.problem_type == "multi_label_classification" or len(head.labels) == 1
        self._for_classes: Callable[[Numbers], Numbers] = _sigmoid if is_each else _softmax
        if head.problem_type == "regression":
            self._for_classes = _ACTIVATIONS["Identity"]
        config = files.text_config
        skips_padding = not head.is_in_modules and config.get("is_causal") is not False
        is_encoder = config.get("model_type") in ENCODERS
        self._padding = config.get("pad_token_id") if skips_padding and not is_encoder else None

    def without_padding(self, tokens: Tokens) -> Tokens:
        """An input up to the token that a decoder's head reads: the last that is not padding."""
        if not isinstance(self._padding, int) or not len(tokens) or tokens[-1] != self._padding:
            return tokens
        return tokens[: np.flatnonzero(tokens != self._padding).max(initial=0) + 1]

    def score(self, logits: Vector, use_activation: bool) -> float:
        numbers = logits.astype(np.float64)
        return float((self._for_score(numbers) if use_activation else numbers)[0])

    def classify(self, logits: Vector, use_activation: bool) -> Classification:
        numbers = logits.astype(np.float64)
        probs = self._for_classes(numbers) if use_activation else numbers
        return Classification(self._labels[int(logits.argmax())], probs.tolist())
