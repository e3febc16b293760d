"""Reads the tensors of a draft head, from any of the files that such heads are published in."""

import re

import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor

from llm_engine.models.tensors import TensorSource
from llm_proto.errors import SetupError
from llm_proto.hub.model_files import ModelFiles

_PREFIX = re.compile(r"^(?:(?:model|medusa_heads?)\.|fusion_)")
_BLOCK = re.compile(r"^transformer\.")  # Speculators' name for the first EAGLE's
_PICKLES = ("medusa_lm_head.pt", "pytorch_model.bin")


class HeadCheckpoint(TensorSource):
    """A draft head's tensors, without the prefix that some formats give their names."""

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        found = _load(files)
        if any(name.startswith("medusa_head.") for name in found):  # beside a whole model
            found = {k: v for k, v in found.items() if k.startswith("medusa_head.")}
        self._tensors = {
            _BLOCK.sub("layers.0.", _PREFIX.sub("", name)): tensor for name, tensor in found.items()
        }
        self._unread = {name for name in self._tensors if not name.endswith("inv_freq")}
        self._digest = xxhash.xxh3_128()
        self.elements = sum(tensor.numel() for tensor in self._tensors.values())

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._tensors:
            raise SetupError(f"The draft head {self.name!r} has no tensor {name!r}.")
        return tuple(self._tensors[name].shape)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.shape(name) != shape:
            raise SetupError(
                f"The draft head {self.name!r} does not fit this model: its tensor {name!r} is "
                f"{list(self.shape(name))}, where {list(shape)} is needed."
            )
        tensor = self._tensors[name].detach().contiguous()
        self._unread.discard(name)
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    def columns(self, token_ids: Tensor, vocab_size: int) -> Tensor:
        """The column of each token of the vocabulary, or -1, in a head that scores only these."""
        if (
            token_ids.is_floating_point()
            or not 0 <= token_ids.min() <= token_ids.max() < vocab_size
        ):
            raise SetupError(
                f"The draft head {self.name!r} does not fit this model: it names tokens outside "
                f"the vocabulary of {vocab_size:,}."
            )
        columns = torch.full((vocab_size,), -1, dtype=torch.int32)
        columns[token_ids.long()] = torch.arange(len(token_ids), dtype=torch.int32)
        return columns

    def finish(self, *unneeded: str) -> bytes:
        """Return a digest.

        Refuses a tensor that nothing has read, as a sign of an unknown variant.
        """
        if left := sorted(self._unread.difference(unneeded)):
            raise SetupError(
                f"The draft head {self.name!r} is of a kind that is not supported: nothing uses "
                f"its tensor {left[0]!r}."
            )
        self._tensors.clear()
        return self._digest.digest()


def _load(files: ModelFiles) -> dict[str, Tensor]:
    names = ("medusa_lm_head.safetensors", *files.weight_files()[:1], *_PICKLES)
    if (name := next(filter(files.has, names), None)) is None:
        raise SetupError(f"The draft head {files.name!r} has none of {', '.join(names)}.")
    paths = files.fetch(files.weight_files() if name == names[1] else [name])
    try:
        if name not in _PICKLES:
            return {key: tensor for path in paths for key, tensor in load_file(path).items()}
        # With `weights_only`, a pickle can build tensors and plain containers, and run no code.
        found = torch.load(paths[0], map_location="cpu", weights_only=True)
        return {str(key): tensor for key, tensor in found.items() if isinstance(tensor, Tensor)}
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = (str(error).strip() or repr(error)).splitlines()[0].split(". ")[0]
        raise SetupError(
            f"Cannot read {name} of {files.name!r} as plain tensors: {cause}."
        ) from None
