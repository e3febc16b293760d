"""Speculation's ops in plain torch."""

from llm_engine.backends.drafting import DraftOps


class ReferenceDraftOps(DraftOps, name="reference"):
    """The references of the drafting ops. They need no backend, so any backend may use them."""
