"""A LoRA adapter as requests name it. `llm_proto.hub.adapter_files` reads its files."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Adapter:
    """Identifies an adapter, and says where a worker finds it."""

    digest: str  # of its content, which alone decides whether two are the same
    source: str  # a folder, or a hub name
    revision: str | None = None
    # A worker adds them once it has read the files.
    weights: object = field(default=None, compare=False, repr=False)
