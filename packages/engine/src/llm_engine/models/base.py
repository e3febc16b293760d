"""What the runtime needs of a model, and how it finds the class for a checkpoint."""

from abc import ABC, abstractmethod
from importlib.metadata import entry_points
from typing import Annotated, Any, ClassVar

import msgspec
from torch import Tensor

from llm_engine.backends.buffers import AttentionShape, Batch
from llm_engine.layers.basic import Embedding, Linear
from llm_engine.layers.decoder import Decoder
from llm_engine.models.weights import Weights
from llm_proto.errors import SetupError

Size = Annotated[int, msgspec.Meta(ge=1)]


class ModelConfig(msgspec.Struct, kw_only=True):
    """The part of config.json that an architecture reads, with the defaults of transformers."""

    vocab_size: Size

    @property
    def context_length(self) -> int:
        raise NotImplementedError


class Model(ABC):
    """Found through the `llm_engine.models` entry points, by the config's `architectures`."""

    config_type: ClassVar[type[ModelConfig]]
    embedding: Embedding
    decoder: Decoder
    head: Linear  # from hidden states to logits

    @abstractmethod
    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None: ...

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The final hidden state of each token."""

    @property
    def attention_shapes(self) -> list[AttentionShape]:
        return [block.attention.shape for block in self.decoder.blocks]


def find_model(config: dict[str, Any]) -> tuple[type[Model], ModelConfig]:
    installed = entry_points(group="llm_engine.models")
    names = [str(name) for name in config.get("architectures") or ()]
    supported = [name for name in names if name in installed.names]
    if not supported:
        raise SetupError(
            f"The architecture {', '.join(names) or '(none in config.json)'} is not supported. "
            f"These are: {', '.join(sorted(installed.names))}."
        )
    if config.get("quantization_config"):
        raise SetupError("Quantized checkpoints are not supported. Use the unquantized model.")
    model: type[Model] = installed[supported[0]].load()
    try:
        return model, msgspec.convert(config, model.config_type)
    except msgspec.ValidationError as error:
        raise SetupError(f"This config.json is not supported: {error}.") from None
