"""OpenAI's POST /v1/embeddings."""

import base64
from dataclasses import dataclass
from typing import Any, Literal, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from llm_gateway.dialects.base import Json, Prompts, each_prompt, naming
from llm_gateway.dialects.json_text import JsonArray
from llm_gateway.dialects.pooling import POOLING_RULES, PoolingOptions, PoolingRequest, check_count
from llm_gateway.dialects.rules import FieldRules, refused
from llm_gateway.generation.generation import Generation
from llm_gateway.models import ServedModel
from llm_proto.errors import InvalidRequest
from llm_proto.validation.fields import parse_fields
from llm_text import Delta, EmbeddingParams

Format = Literal["float", "base64"]
Dtype = Literal["float32", "float16", "bfloat16"]
# The fields of vLLM and llama.cpp that are not built.
_RULES = FieldRules(
    {
        **POOLING_RULES,
        "content": refused(remedy="Use input."),
        "embd_normalize": refused(-1, 2, remedy="Use 2 for length 1, or -1 for none."),
        "embed_dtype": refused(*get_args(Dtype), remedy="Use float32, float16 or bfloat16."),
        "encoding_format": refused(*get_args(Format), remedy="Use float or base64."),
        "messages": refused(remedy="Send the text as input."),
    }
)


@dataclass(kw_only=True)
class EmbeddingOptions(EmbeddingParams, PoolingOptions):
    """The fields of an embeddings request."""

    input: Prompts
    encoding_format: Format = "float"
    embed_dtype: Dtype = "float32"
    endianness: Literal["native", "little", "big"] = "little"
    use_activation: bool | None = None  # vLLM's name for `normalize`
    embd_normalize: Literal[-1, 2] | None = None  # and llama.cpp's: none, or Euclidean
    add_special_tokens: bool = True

    def normalizes(self) -> bool | None:
        euclidean = None if self.embd_normalize is None else self.embd_normalize == 2
        given = {self.normalize, self.use_activation, euclidean} - {None}
        if len(given) > 1:
            raise InvalidRequest(
                "normalize: it, use_activation and embd_normalize must agree.", "normalize"
            )
        return given.pop() if given else None


class EmbeddingRequest(PoolingRequest):
    """An embeddings request. Each input runs as a choice of its own."""

    fields = (EmbeddingOptions,)
    operation = "embeddings"
    task = "embed"
    summary = "Embed each input."

    def __init__(self, body: Json, model: ServedModel) -> None:
        self.names = {"prompt": "input"}
        _RULES.check(body)
        self._options = options = parse_fields(EmbeddingOptions, body)
        options.normalize, self._text = options.normalizes(), model.text.embeddings
        self.model_name = options.model or model.names[0]
        check_count("input", inputs := each_prompt(options.input))
        with naming(self.names):
            self.choices = model.text.lower_embeddings(
                inputs,
                options,
                model.max_model_len,
                add_special_tokens=options.add_special_tokens,
                **options.for_requests(model),
            )

    def whole(self, replies: list[Delta], generation: Generation) -> Json:
        data = JsonArray.of(
            {"object": "embedding", "index": reply.index, "embedding": self._written(reply)}
            for reply in replies
        )
        return self.listed("embd", generation, data=data)

    def vector(self, reply: Delta) -> NDArray[np.float32]:
        assert reply.embedding is not None
        return self._text.shortened(reply.embedding, self._options).astype("<f4")

    def _written(self, reply: Delta) -> Any:
        vector = self.vector(reply)
        if self._options.encoding_format == "float":
            # One at a time, since the encoder keeps the GIL.
            return msgspec.Raw(msgspec.json.encode(vector.tolist()))
        numbers = _rounded(vector, self._options.embed_dtype)
        order: Literal["<", ">"] = ">" if self._options.endianness == "big" else "<"
        data = numbers.astype(numbers.dtype.newbyteorder(order)).tobytes()
        return base64.b64encode(data).decode()


def _rounded(vector: NDArray[np.float32], dtype: Dtype) -> NDArray[Any]:
    """Round to the nearest, with ties to even. numpy lacks bfloat16, so that comes as its bits."""
    if dtype == "bfloat16":
        bits = vector.view("<u4")
        return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    with np.errstate(over="ignore"):
        rounded = vector.astype(dtype)
    if not np.isfinite(rounded).all():
        raise InvalidRequest("embed_dtype: an embedding overflows float16.", "embed_dtype")
    return rounded
