"""Throughline's OpenAI-compatible HTTP service. Its interface is the `gateway` command."""

__all__: list[str] = []
