"""The dialects by route. An entry gives a dialect its HTTP route, OpenAPI entry and batch URL."""

from llm_gateway.dialects.anthropic import MessagesRequest
from llm_gateway.dialects.base import ApiRequest
from llm_gateway.dialects.classify import ClassifyRequest
from llm_gateway.dialects.openai_audio import TranscriptionRequest, TranslationRequest
from llm_gateway.dialects.openai_chat import ChatCompletionRequest
from llm_gateway.dialects.openai_compact import CompactRequest
from llm_gateway.dialects.openai_completions import CompletionRequest
from llm_gateway.dialects.openai_embeddings import EmbeddingRequest
from llm_gateway.dialects.openai_responses import ResponsesRequest
from llm_gateway.dialects.scoring import RerankRequest, ScoreRequest

DIALECTS: dict[str, type[ApiRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/responses/compact": CompactRequest,
    "/v1/messages": MessagesRequest,
    "/v1/embeddings": EmbeddingRequest,
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], RerankRequest),
    **dict.fromkeys(["/score", "/v1/score"], ScoreRequest),
    "/classify": ClassifyRequest,
    "/v1/audio/transcriptions": TranscriptionRequest,
    "/v1/audio/translations": TranslationRequest,
}
