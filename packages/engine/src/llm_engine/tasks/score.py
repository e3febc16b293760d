"""The task `score`: it runs as `embed` does, and its pooling ends in a head with one label."""

from llm_engine.tasks.embed import create_spec

__all__ = ["create_spec"]
