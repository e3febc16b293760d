"""What the dialects of models that pool share: embeddings, scores and classes."""

import time
import uuid
from collections.abc import Sized
from dataclasses import dataclass

from llm_gateway.dialects.base import ApiRequest, Json
from llm_gateway.dialects.rules import refused
from llm_gateway.generation.generation import Generation
from llm_gateway.models import ServedModel
from llm_proto.errors import InvalidRequest
from llm_text import Delta
from llm_text.embeddings import Vector
from llm_text.scoring import RequestOptions

MAX_INPUTS = 2048

# The fields of vLLM that no such route has.
POOLING_RULES = {
    "media_io_kwargs": refused({}),
    "mm_processor_kwargs": refused({}),
    "padding": refused("do_not_pad"),
}
HEAD_RULES = POOLING_RULES | dict.fromkeys(
    ["activation", "softmax"], refused(True, remedy="Use use_activation.")
)


@dataclass(kw_only=True)
class PoolingOptions:
    """The fields that every such request has."""

    model: str = ""
    priority: int = 0
    cache_salt: str | None = None

    def for_requests(self, model: ServedModel) -> RequestOptions:
        return {"priority": self.priority, "cache_salt": self.cache_salt, "adapter": model.adapter}


class PoolingRequest(ApiRequest):
    """A request whose inputs each run as a choice, and give one vector."""

    stream = False
    model_name: str

    def listed(self, kind: str, generation: Generation, **results: object) -> Json:
        """A reply with these results. `kind` begins its id."""
        tokens = generation.usage(1).prompt_tokens
        return {
            "id": f"{kind}-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model_name,
            "system_fingerprint": generation.system_fingerprint,
            **results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def check_count(name: str, inputs: Sized) -> None:
    if not len(inputs):
        raise InvalidRequest(f"{name}: the list is empty; at least one is needed.", name)
    if len(inputs) > MAX_INPUTS:
        raise InvalidRequest(
            f"{name}: there are {len(inputs):,}, and the limit is {MAX_INPUTS:,}. Split the "
            "request.",
            name,
        )


def vectors(replies: list[Delta]) -> list[Vector]:
    found = [reply.embedding for reply in replies if reply.embedding is not None]
    assert len(found) == len(replies)
    return found
