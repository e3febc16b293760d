"""POST /v1/embeddings"""

import base64
import time
import uuid
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_gateway.dialects.base import Call, Json, Prompts, ServedModel, each_prompt, naming
from llm_gateway.generation import Generation
from llm_proto.errors import InvalidRequest
from llm_proto.fields import parse_fields
from llm_proto.settings import Positive
from llm_text import Delta, embedding_params, shortened

MAX_INPUTS = 2048


@dataclass(kw_only=True)
class EmbeddingOptions:
    model: str = ""
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    priority: int = 0
    cache_salt: str | None = None


class EmbeddingsCall(Call):
    fields = (EmbeddingOptions,)
    operation = "embeddings"
    embeds = True
    stream = False

    def __init__(self, body: Json, model: ServedModel) -> None:
        self.names = {"prompt": "input"}
        self._options = options = parse_fields(EmbeddingOptions, body)
        self._model_name = options.model or model.names[0]
        inputs = each_prompt(options.input)
        if len(inputs) > MAX_INPUTS:
            raise InvalidRequest(
                f"input: there are {len(inputs):,}, and the limit is {MAX_INPUTS:,}. Split the "
                "request.",
                "input",
            )
        params = embedding_params(options.truncate_prompt_tokens, options.truncation_side)
        special, longest = options.add_special_tokens, model.max_model_len
        with naming(self.names):
            self.choices = model.text.lower(
                [model.text.encode_to_embed(one, special, params, longest) for one in inputs],
                params,
                priority=options.priority,
                cache_salt=options.cache_salt,
                adapter=model.adapter,
            )

    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        tokens = generation.usage(1).prompt_tokens
        return {
            "id": f"embd-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self._model_name,
            "data": [
                {"object": "embedding", "index": reply.index, "embedding": self._written(reply)}
                for reply in replies
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def vector(self, reply: Delta) -> NDArray[np.float32]:
        assert reply.embedding is not None
        return shortened(reply.embedding, self._options.dimensions).astype("<f4")

    def _written(self, reply: Delta) -> Any:
        vector = self.vector(reply)
        if self._options.encoding_format == "float":
            # One at a time, since the encoder keeps the GIL.
            return msgspec.Raw(msgspec.json.encode(vector.tolist()))
        return base64.b64encode(vector.tobytes()).decode()
