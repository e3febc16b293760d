from tests.engine.conftest import isa

__all__ = ["isa"]


def pytest_ignore_collect(collection_path, config):
    """test_arm.py needs `--cpu=arm` of plugin.py, and test_x86.py needs `--cpu=x86`."""
    cpu = config.getoption("cpu", None)
    return collection_path.stem in {"test_arm", "test_x86"} - {f"test_{cpu}"} or None
