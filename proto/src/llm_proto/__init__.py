"""What Throughline's gateway and workers must agree on."""

from llm_proto.errors import InvalidRequest, SetupError
from llm_proto.sampling import SamplingParams, StructuredOutputsParams

__all__ = ["InvalidRequest", "SamplingParams", "SetupError", "StructuredOutputsParams"]
