"""Digests of a model's files, by which a gateway tells whether a worker has the same model."""

import hashlib
import json
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles

_SAMPLES, _SAMPLE_BYTES = 32, 1024  # of each file of weights
_NOT_OF_THE_MODEL = ("transformers_version", "_name_or_path")


class ModelIdentity(NamedTuple):
    """The digests of a model's files. One is empty where its files are not at hand."""

    config_digest: bytes
    tokenizer_digest: bytes
    weights_sample: bytes

    @classmethod
    def of(cls, files: ModelFiles) -> Self:
        config = {
            k: v for k, v in files.read_json("config.json").items() if k not in _NOT_OF_THE_MODEL
        }
        tokenizer = files.folder / "tokenizer.json"
        try:
            return cls(
                hashlib.sha256(json.dumps(config, sort_keys=True).encode()).digest(),
                hashlib.sha256(tokenizer.read_bytes()).digest() if tokenizer.is_file() else b"",
                _sample_weights(files),
            )
        except OSError as error:
            raise SetupError(f"Cannot read the files of {files.name!r}: {error}.") from None

    def difference(self, other: "ModelIdentity") -> str | None:
        """Name the files that the two are known to differ in, if any."""
        names = ("config.json", "tokenizer.json", "weights")
        found = [name for name, a, b in zip(names, self, other, strict=True) if a and b and a != b]
        return " and ".join(found) or None


def _sample_weights(files: ModelFiles) -> bytes:
    """Hash a few spots of each file of weights.

    A gateway should not have to read gigabytes, and a fine-tune differs nearly everywhere.
    """
    paths, digest = files.weight_paths, hashlib.sha256()
    if not all(path.is_file() for path in paths):
        return b""
    for path in paths:
        with path.open("rb") as file:
            start = _data_start(files, path, file)
            size = path.stat().st_size - start
            for i in range(_SAMPLES if size > 0 else 0):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start + size * i // _SAMPLES))
    return digest.digest()


def _data_start(files: ModelFiles, path: Path, file: BinaryIO) -> int:
    """Where a file's tensors begin, past the header's metadata."""
    if files.gguf is None:
        return 8 + int.from_bytes(file.read(8), "little")
    own = (t.offset for t in files.gguf.tensors.values() if Path(t.file).name == path.name)
    return min(own, default=path.stat().st_size)
