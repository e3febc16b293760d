"""Throughline's inference engine."""

from typing import TYPE_CHECKING, Any

from llm_proto import InvalidRequest, SamplingParams, SetupError, StructuredOutputsParams

if TYPE_CHECKING:
    from llm_engine.llm import LLM, CompletionOutput, Logprob, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "InvalidRequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "SetupError",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    # On demand, so that the worker can check its flags before it spends seconds importing torch.
    if name in __all__:
        from llm_engine import llm

        return getattr(llm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
