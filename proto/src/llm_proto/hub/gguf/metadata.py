"""Looks up what the files of one GGUF model say of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llm_proto.errors import SetupError
from llm_proto.hub.gguf.header import StoredTensor


@dataclass(frozen=True)
class Metadata:
    """A model's keys and tensors. A key of its architecture is named without that prefix."""

    name: str  # of its first file
    values: dict[str, Any]
    tensors: dict[str, StoredTensor]
    read_vector: Callable[[StoredTensor], list[float]]

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(f"{self.architecture}.{key}", self.values.get(key, default))

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise self.refusal(f"it lacks the key {key}")
        return value

    def most(self, key: str, default: Any = None) -> Any:
        """A key's value, or the largest if it has one for each layer."""
        value = self.get(key, default)
        return max(value) if isinstance(value, list) else value

    def each_layer(self, key: str) -> list[Any]:
        value = self[key]
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def pick(self, keys: dict[str, str]) -> dict[str, Any]:
        """The `most` of those of the keys that it has, each under its name in `keys`."""
        return {name: value for name, key in keys.items() if (value := self.most(key)) is not None}

    def shape(self, tensor: str) -> tuple[int, ...]:
        """The shape of a tensor, in the first layer that has it. Empty if there is none."""
        found = (t.shape for name, t in self.tensors.items() if f".{name}".endswith(f".{tensor}"))
        return next(found, ())

    def has(self, tensor: str) -> bool:
        return bool(self.shape(tensor))

    @property
    def layers(self) -> int:
        """The number of its layers, less those of an MTP head."""
        if not 0 < (count := self["block_count"]) <= len(self.tensors):
            raise self.refusal(f"it has {count:,} layers and {len(self.tensors):,} tensors")
        if not 0 <= (of_head := self.get("nextn_predict_layers", 0)) < count:
            raise self.refusal(f"{of_head:,} of its {count:,} layers are an MTP head's")
        return int(count - of_head)

    def layers_with(self, *tensors: str) -> list[bool]:
        """Whether each layer has one of the tensors."""
        names = [[f"blk.{i}.{tensor}" for tensor in tensors] for i in range(self.layers)]
        return [any(name in self.tensors for name in own) for own in names]

    def vector(self, tensor: str) -> list[float]:
        """The numbers of a small tensor, or none if it is absent."""
        return self.read_vector(self.tensors[tensor]) if tensor in self.tensors else []

    def refusal(self, cause: str) -> SetupError:
        return SetupError(f"Cannot serve {self.name}: {cause}.")
