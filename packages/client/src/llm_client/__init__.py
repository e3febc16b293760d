"""A typed async client for Throughline's gRPC service."""

from llm_client._client import AsyncClient
from llm_client._errors import (
    AuthenticationFailed,
    ClientError,
    ContextLengthExceeded,
    DeadlineExceeded,
    IncompleteOutput,
    InvalidRequest,
    ModelNotFound,
    RateLimited,
    ServerError,
    Unavailable,
)
from llm_client._stream import Stream
from llm_client._types import (
    ChatOptions,
    Choice,
    Image,
    Logprob,
    Message,
    Model,
    Options,
    Reply,
    StructuredOutputs,
    Tool,
    ToolCall,
    Usage,
)

__all__ = [
    "AsyncClient",
    "AuthenticationFailed",
    "ChatOptions",
    "Choice",
    "ClientError",
    "ContextLengthExceeded",
    "DeadlineExceeded",
    "Image",
    "IncompleteOutput",
    "InvalidRequest",
    "Logprob",
    "Message",
    "Model",
    "ModelNotFound",
    "Options",
    "RateLimited",
    "Reply",
    "ServerError",
    "Stream",
    "StructuredOutputs",
    "Tool",
    "ToolCall",
    "Unavailable",
    "Usage",
]
