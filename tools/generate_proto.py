"""Generate the Python code for the .proto files, or with --check, fail if it is out of date."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROTO = Path(__file__).resolve().parent.parent / "proto"
GENERATED = PROTO / "src/llm_proto/generated"


def generate(folder: Path) -> None:
    sources = [str(path) for path in sorted((PROTO / "llm").rglob("*.proto"))]
    options = [
        f"-I{PROTO}",
        f"--python_betterproto2_out={folder}",
        "--python_betterproto2_opt=client_generation=none,server_generation=none",
    ]
    # The plugin runs ruff, which must not find this repository's settings.
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", *options, *sources], check=True, cwd=folder
    )
    shutil.rmtree(folder / ".ruff_cache", ignore_errors=True)


def contents(folder: Path) -> dict[Path, str]:
    return {path.relative_to(folder): path.read_text() for path in folder.rglob("*.py")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as name:
        fresh = Path(name)
        generate(fresh)
        if not check:
            shutil.rmtree(GENERATED, ignore_errors=True)
            shutil.copytree(fresh, GENERATED)
        elif contents(fresh) != contents(GENERATED):
            sys.exit("The generated code is out of date. Run `make proto`.")


if __name__ == "__main__":
    main()
