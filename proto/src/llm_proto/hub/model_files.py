"""Finds the files that a model's name stands for, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm_proto.errors import SetupError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    _INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "?_Pooling/config.json",
    "?_Normalize/config.json",
    "adapter_config.json",
)


class ModelFiles:
    """A model's folder. Its settings and tokenizer are there at once; weights come by `fetch`."""

    def __init__(self, name: str, revision: str | None = None, config: str = "config.json") -> None:
        self.name = name
        self._is_local = Path(name).expanduser().is_dir()
        if self._is_local:
            self.folder = Path(name).expanduser()
        else:
            self.folder = self._download(_SMALL_FILES, revision)
        if not (self.folder / config).is_file():
            kind = "transformers model" if config == "config.json" else "PEFT adapter"
            raise SetupError(f"{name!r} has no {config}, so it is not a {kind}.")

    @property
    def pinned(self) -> tuple[str, str | None]:
        """A name and a revision that lead another process to the same files."""
        return (
            (str(self.folder.resolve()), None) if self._is_local else (self.name, self.folder.name)
        )

    @property
    def text_config(self) -> dict[str, Any]:
        """config.json without its nulls, over the part of it that describes the text model."""
        config = self.read_json("config.json")
        parts = config.get("text_config") or {}, config
        return {key: value for part in parts for key, value in part.items() if value is not None}

    @property
    def preprocessor(self) -> dict[str, Any]:
        """The settings for images, which transformers has saved in either of two files."""
        nested = self.read_json("processor_config.json").get("image_processor")
        return nested if isinstance(nested, dict) else self.read_json("preprocessor_config.json")

    @property
    def has_weights(self) -> bool:
        """Whether the weights are at hand, with no download."""
        return self._is_local or all((self.folder / n).is_file() for n in self.weight_files())

    def has(self, name: str) -> bool:
        """Tell whether the model has a file, and fetch it if so."""
        if not self._is_local and not (self.folder / name).is_file():
            self._download([name], self.folder.name)
        return (self.folder / name).is_file()

    def fetch(self, names: Sequence[str]) -> list[Path]:
        paths = [self.folder / name for name in names]
        if not self._is_local and not all(path.is_file() for path in paths):
            self._download(names, self.folder.name)  # the snapshot's folder is named for its commit
        if missing := [path.name for path in paths if not path.is_file()]:
            raise SetupError(
                f"{self.name!r} has no {missing[0]}. Weights are read from safetensors files only."
            )
        return paths

    def weight_files(self) -> list[str]:
        """Name the files of weights.

        In a folder, as in transformers, one whole file wins over an index left beside it.
        """
        is_whole = self._is_local and (self.folder / _WHOLE).is_file()
        name = self.read_json("config.json").get("transformers_weights")
        if name is None:
            name = _WHOLE if is_whole or not (self.folder / _INDEX).is_file() else _INDEX
        elif not str(name).endswith((".safetensors", ".index.json")) or Path(name).name != name:
            raise SetupError(
                f"transformers_weights in config.json is {name!r}, but must name a safetensors "
                "file or index in the model's top folder."
            )
        if name.endswith(".safetensors"):
            return [name]
        self.fetch([name])
        index = self.read_json(name).get("weight_map")
        return sorted(set(index.values())) if index else [_WHOLE]

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if the model has no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {path}: {error}.") from None
        if not isinstance(content, dict):
            raise SetupError(f"Cannot read {path}: it is not a JSON object.")
        return content

    def _download(self, names: Sequence[str], revision: str | None) -> Path:
        # Slow to import, and folders do not need it.
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Silent(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        try:
            bars = Silent if names is _SMALL_FILES else None
            return Path(
                snapshot_download(
                    self.name, revision=revision, allow_patterns=list(names), tqdm_class=bars
                )
            )
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            raise SetupError(
                f"Cannot load the model {self.name!r}: it is not a folder, and the Hugging Face "
                f"hub did not provide it. Check the name, and set HF_TOKEN if it is private or "
                f"gated. ({cause})"
            ) from None
