from tests.engine.conftest import backends, backends_in_each_mode, put

__all__ = ["backends", "backends_in_each_mode", "put"]
