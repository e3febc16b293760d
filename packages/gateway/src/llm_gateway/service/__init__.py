"""The gateway's work on a request, whichever transport has brought it."""

from llm_gateway.service.service import InferenceService as Service  # noqa: F401
