"""A LoRA adapter as requests name it, and the files of PEFT that it stands for."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from llm_proto.errors import InvalidRequest, SetupError
from llm_proto.model_files import ModelFiles

# Options of PEFT that change what an adapter computes, and are not built.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "lora_bias", "modules_to_save", "target_parameters"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"),
)
# These change the base model's weights too.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq")


@dataclass(frozen=True)
class Adapter:
    digest: str  # of its content, which alone decides whether two are the same
    source: str  # a folder, or a hub name
    revision: str | None = None
    # A worker adds them once it has read the files.
    weights: object = field(default=None, compare=False, repr=False)


class LoraConfig(msgspec.Struct):
    """What decides the scales. The ranks are those of the tensors."""

    peft_type: Literal["LORA"] = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    bias: Literal["none"] = "none"


class AdapterFiles:
    """Raises `InvalidRequest` if they cannot be used."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        try:
            files = ModelFiles(source, revision, "adapter_config.json")
            raw = files.read_json("adapter_config.json")
            self.config = msgspec.convert(raw, LoraConfig)
            self.data = files.fetch(["adapter_model.safetensors"])[0].read_bytes()
        except (SetupError, OSError, ValueError, RuntimeError) as error:
            raise refusal(source, str(error).rstrip(".")) from None
        if name := next(filter(raw.get, _UNSUPPORTED), None):
            raise refusal(source, f"{name} is not supported")
        if str(raw.get("init_lora_weights")).startswith(_CHANGES_BASE):
            raise refusal(
                source, "its init_lora_weights changes the base model; convert it to LoRA"
            )
        digest = hashlib.sha256(msgspec.json.encode(self.config, order="sorted"))
        digest.update(self.data)
        self.adapter = Adapter(digest.hexdigest(), *files.pinned)


def refusal(source: str, cause: str) -> InvalidRequest:
    message = f"Cannot use the adapter {source[:300]!r}: {cause}."
    return InvalidRequest(message, "model", "invalid_adapter")
