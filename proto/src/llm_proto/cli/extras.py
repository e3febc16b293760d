"""Tells users which optional part of a package to install."""

from importlib.metadata import version
from importlib.util import find_spec

from llm_proto.errors import SetupError


def require_extra(package: str, extra: str, *modules: str, needed_by: str = "This") -> None:
    """Raise unless the modules, which the package's extra brings, are installed."""
    if missing := [name for name in modules if find_spec(name) is None]:
        # Given no version, pip could fall back on an unrelated package of the same name.
        requirement = f"{package}[{extra}]=={version(package)}"
        raise SetupError(
            f"{needed_by} needs {' and '.join(missing)}. "
            f"Install '{requirement}' from Throughline's wheels or repository."
        )
