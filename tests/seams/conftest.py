import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def seam_models(monkeypatch, pytestconfig):
    """Installs the entry points of `additions.py`, for this process and for its ranks."""
    monkeypatch.syspath_prepend(plugin := Path(__file__).parent / "plugin")
    paths = os.pathsep.join([str(plugin), str(pytestconfig.rootpath)])
    monkeypatch.setenv("PYTHONPATH", paths, prepend=os.pathsep)
