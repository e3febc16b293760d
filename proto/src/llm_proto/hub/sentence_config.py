"""Reads the files that sentence-transformers saves beside a model."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles


@dataclass(frozen=True)
class SentenceConfig:
    """The settings of sentence-transformers. All are empty for a plain transformers model."""

    modules: list[tuple[str, str]] = field(default_factory=list)  # each one's class and folder
    model: dict[str, Any] = field(default_factory=dict)  # config_sentence_transformers.json
    transformer: dict[str, Any] = field(default_factory=dict)  # sentence_bert_config.json
    pooling: dict[str, Any] = field(default_factory=dict)
    normalize: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, files: ModelFiles) -> Self:
        # Early releases named this file for the architecture.
        paths = files.folder.glob("sentence_*_config.json")
        names = ["sentence_bert_config.json", *sorted(path.name for path in paths)]
        transformer = next(filter(None, map(files.read_json, names)), {})
        if not (path := files.folder / "modules.json").is_file():
            return cls(transformer=transformer)
        try:
            modules = [(_short(m["type"]), str(m["path"])) for m in json.loads(path.read_bytes())]
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise SetupError(f"Cannot read {path}: {error!r}.") from None
        configs = {kind: f"{folder}/config.json" for kind, folder in modules if folder}
        return cls(
            modules,
            files.read_json("config_sentence_transformers.json"),
            transformer,
            files.read_json(name) if (name := configs.get("Pooling")) and files.has(name) else {},
            files.read_json(name) if (name := configs.get("Normalize")) else {},
        )


def _short(module: str) -> str:
    """Shorten the name of a class of the library. Any other keeps its full one."""
    return module.rpartition(".")[2] if module.startswith("sentence_transformers.") else module
