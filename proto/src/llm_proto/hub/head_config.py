"""Reads what a checkpoint says of its head for scores or classes."""

from dataclasses import dataclass
from typing import Any, Self

from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles
from llm_proto.hub.sentence_config import SentenceConfig
from llm_proto.tasks import Task

CLASSIFIER = "ForSequenceClassification"  # how the names of such architectures end
# The values of `model_type` whose heads do not read the last token, as a decoder's does.
ENCODERS = ("bert", "camembert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")


@dataclass(frozen=True)
class HeadConfig:
    """A head that gives a sequence one logit for each label."""

    labels: tuple[str, ...]
    problem_type: str | None
    activation: str | None  # the class that sentence-transformers applies to a score
    is_in_modules: bool  # those of sentence-transformers; otherwise the architecture has it

    @property
    def task(self) -> Task:
        return "score" if len(self.labels) == 1 else "classify"

    @classmethod
    def of(cls, files: ModelFiles, saved: SentenceConfig) -> Self | None:
        """The head of a classifier or a cross-encoder, or None for any other model."""
        config = files.read_json("config.json")
        is_classifier = any(str(n).endswith(CLASSIFIER) for n in config.get("architectures") or ())
        if not (saved.is_cross_encoder if saved.modules else is_classifier):
            return None
        is_in_modules = len(saved.modules) > 1
        try:
            labels = _labels(config)
            if is_in_modules:
                count = saved.modules[-1].config.get("out_features", 1)
                labels = labels if count == len(labels) else _labels({"num_labels": count})
            paths = (
                saved.model.get("activation_fn"),
                (config.get("sentence_transformers") or {}).get("activation_fn"),
                config.get("sbert_ce_default_activation_function"),
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise SetupError(
                f"Cannot read the labels of {files.name!r}: id2label in config.json must number "
                f"them from 0 ({error!r})."
            ) from None
        activation = next(filter(None, map(torch_class, paths)), None)
        return cls(labels, config.get("problem_type"), activation, is_in_modules)


def torch_class(path: object) -> str | None:
    """The name of a saved activation's class. sentence-transformers ignores all but torch's."""
    return path.rpartition(".")[2] if isinstance(path, str) and path.startswith("torch.") else None


def _labels(config: dict[str, Any]) -> tuple[str, ...]:
    named = {int(i): str(label) for i, label in (config.get("id2label") or {}).items()}
    count = config.get("num_labels") or len(named) or 2
    return tuple(named[i] if len(named) == count else f"LABEL_{i}" for i in range(count))
