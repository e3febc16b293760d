"""Throughline's inference engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llm_proto import InvalidRequest, SamplingParams, SetupError, StructuredOutputsParams

if TYPE_CHECKING:
    from llm_engine.llm import LLM
    from llm_engine.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        LoRARequest,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
        TranscriptionOutput,
    )

__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "InvalidRequest",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "SetupError",
    "StructuredOutputsParams",
    "TranscriptionOutput",
]


def __getattr__(name: str) -> Any:
    # On demand, so that the worker can check its flags before it spends seconds importing torch.
    if name in __all__:
        return getattr(import_module(f"llm_engine.{'llm' if name == 'LLM' else 'outputs'}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
