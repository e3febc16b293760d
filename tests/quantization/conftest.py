from tests.engine.conftest import backends, put

__all__ = ["backends", "put"]
