"""Runs a parsed request on the fleet, and decodes its tokens into deltas."""

from llm_gateway.generation.generation import Generation, Usage  # noqa: F401
