"""How a model's hidden states become one embedding, as sentence-transformers saves it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_proto.hub.sentence_config import SentenceConfig

# By the older keys of a config.
_MODES = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_MODULES = ["Transformer", "Pooling", "Normalize"]
# The one value of each key that is built, by the part of `SentenceConfig` that has the key.
_MODEL = {"model_type": "SentenceTransformer"}
_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "processing_kwargs": None,
    "query_expansion": None,
    "tokenizer_name_or_path": None,
}
_MODALITY = {"method": "forward", "method_output_name": "last_hidden_state"}
_NORMALIZE = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
# Keywords for transformers' loaders, under their new names and their old ones.
_LOADERS = (
    *("model_kwargs", "processor_kwargs", "config_kwargs"),
    *("model_args", "tokenizer_args", "config_args"),
)
_ACCEPTED = {  # the last is honoured, and the others cannot change an embedding
    *("add_pooling_layer", "attn_implementation", "dtype", "padding_side", "torch_dtype"),
    *("trust_remote_code", "model_max_length"),
}


@dataclass(frozen=True)
class Pooling:
    """A way to reduce a sequence's hidden states to one vector. Its repr is in the fingerprint."""

    mode: str
    normalizes: bool = True
    longest: int | None = None  # tokens

    def __call__(
        self, states: NDArray[np.float32], start: int = 0, normalize: bool | None = None
    ) -> NDArray[np.float32]:
        """Pool one sequence's rows, of which those before `start` do not count."""
        states = states if self.mode == "lasttoken" else states[start:]
        count = len(states)
        if self.mode in ("cls", "lasttoken"):
            vector = states[0 if self.mode == "cls" else -1]
        elif self.mode == "max":
            vector = states.max(axis=0)
        elif self.mode == "weightedmean":
            vector = np.average(states, axis=0, weights=start + np.arange(1, count + 1))
        else:
            vector = states.sum(axis=0) / (count if self.mode == "mean" else count**0.5)
        if self.normalizes if normalize is None else normalize:
            vector = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
        return np.asarray(vector, np.float32)


def saved_pooling(files: ModelFiles) -> Pooling | None:
    """The pooling that a sentence-transformers model was saved with, or None for another model."""
    if not (saved := SentenceConfig.of(files)).modules:
        return None
    _check_modules(saved.modules)
    _check_keys(saved)
    name = f"{saved.modules[1][1]}/config.json"
    modes = saved.pooling.get("pooling_mode") or [
        mode for key, mode in _MODES.items() if saved.pooling.get(f"pooling_mode_{key}")
    ]
    modes = (modes if isinstance(modes, list) else [modes]) or ["mean"]
    if not saved.pooling or len(modes) != 1 or modes[0] not in _MODES.values():
        raise SetupError(f"{name} must name one of these poolings: {', '.join(_MODES.values())}.")
    keywords = saved.transformer.get("processor_kwargs") or saved.transformer.get("tokenizer_args")
    longest = (keywords or {}).get("model_max_length") or saved.transformer.get("max_seq_length")
    longest = longest or files.read_json("tokenizer_config.json").get("model_max_length")
    return Pooling(modes[0], len(saved.modules) == 3, int(longest) if longest else None)


def _check_modules(modules: list[tuple[str, str]]) -> None:
    kinds = [kind for kind, _ in modules]
    if odd := [kind for kind in kinds if kind not in _MODULES]:
        raise SetupError(f"The sentence-transformers module {odd[0]} is not supported.")
    if kinds not in (_MODULES, _MODULES[:2]):
        raise SetupError(
            f"modules.json lists {', '.join(kinds)}, but must list Transformer, Pooling and "
            "perhaps Normalize, in that order."
        )
    if (folder := modules[0][1]) not in ("", "."):
        raise SetupError(
            f"modules.json has the Transformer in {folder!r}. Save the model again with "
            "sentence-transformers, which puts it in the top folder."
        )


def _check_keys(saved: SentenceConfig) -> None:
    """Refuse the keys that would change the embedding, and are not supported."""
    modalities = saved.transformer.get("modality_config") or {}
    modality = modalities.get("message") or modalities.get("text") or {}
    parts: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
        ("config_sentence_transformers.json", saved.model, _MODEL),
        ("sentence_bert_config.json", saved.transformer, _TRANSFORMER),
        ("the modality_config of sentence_bert_config.json", modality, _MODALITY),
        ("the config of the Normalize module", saved.normalize, _NORMALIZE),
    ]
    for loader in _LOADERS:
        given = saved.transformer.get(loader) or {}
        unset = dict.fromkeys(given.keys() - _ACCEPTED)
        parts.append((f"the {loader} of sentence_bert_config.json", given, unset))
    for place, given, built in parts:
        for key in sorted(built):
            if given.get(key) not in (None, {}, built[key]):
                raise SetupError(f"In {place}, {key} is {given[key]!r}, which is not supported.")
