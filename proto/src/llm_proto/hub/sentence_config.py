"""Reads the files that sentence-transformers saves beside a model."""

import json
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles


class Module(NamedTuple):
    """An entry of modules.json."""

    kind: str  # its class
    folder: str
    config: dict[str, Any]  # the config.json in that folder


@dataclass(frozen=True)
class SentenceConfig:
    """The settings of sentence-transformers. All are empty for a plain transformers model."""

    modules: list[Module] = field(default_factory=list)
    model: dict[str, Any] = field(default_factory=dict)  # config_sentence_transformers.json
    transformer: dict[str, Any] = field(default_factory=dict)  # sentence_bert_config.json

    @property
    def is_cross_encoder(self) -> bool:
        return self.model.get("model_type") == "CrossEncoder"

    @property
    def template_options(self) -> dict[str, Any]:
        """The keywords that are saved for the chat template."""
        return dict((self.transformer.get("processing_kwargs") or {}).get("chat_template") or {})

    def config_of(self, kind: str) -> dict[str, Any]:
        """The config of the first module of this class, or an empty one."""
        return next((module.config for module in self.modules if module.kind == kind), {})

    @classmethod
    def of(cls, files: ModelFiles) -> Self:
        # Early releases named this file for the architecture.
        paths = files.folder.glob("sentence_*_config.json")
        names = ["sentence_bert_config.json", *sorted(path.name for path in paths)]
        transformer = next(filter(None, map(files.read_json, names)), {})
        if not (path := files.folder / "modules.json").is_file():
            return cls(transformer=transformer)
        try:
            listed = [(_short(m["type"]), str(m["path"])) for m in json.loads(path.read_bytes())]
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise SetupError(f"Cannot read {path}: {error!r}.") from None
        modules = [Module(kind, folder, _config(files, kind, folder)) for kind, folder in listed]
        return cls(modules, files.read_json("config_sentence_transformers.json"), transformer)


def _config(files: ModelFiles, kind: str, folder: str) -> dict[str, Any]:
    if PurePosixPath(folder).is_absolute() or ".." in PurePosixPath(folder).parts:
        raise SetupError(f"modules.json has the {kind} in {folder!r}, outside the model's folder.")
    name = f"{folder}/config.json"
    # Normalize seldom has a config, so the hub is not asked for one.
    return files.read_json(name) if folder and (kind == "Normalize" or files.has(name)) else {}


def _short(module: str) -> str:
    """Shorten the name of a class of the library. Any other keeps its full one."""
    return module.rpartition(".")[2] if module.startswith("sentence_transformers.") else module
