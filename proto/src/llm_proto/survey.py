"""What an engine tells a gateway of a model before it is loaded, so that several can share."""

from msgspec import Struct

from llm_proto.tasks import Task


class ModelSurvey(Struct, frozen=True):
    """What a model's config and this machine's devices show."""

    task: Task
    context_length: int
    needs_whole_prompt: bool = False  # as an encoder does, which caches nothing
    is_encoder_decoder: bool = False
    gpus: tuple[int, ...] = ()  # the bytes of each one that is visible; none if it uses no GPU
    weight_bytes: int = 0  # counted only for a GPU
