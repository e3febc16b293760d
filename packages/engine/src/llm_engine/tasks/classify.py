"""The task `classify`: it runs as `embed` does, and pooling ends in a head with several labels."""

from llm_engine.tasks.embed import create_spec

__all__ = ["create_spec"]
