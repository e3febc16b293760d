"""Generate the Python code for the .proto files, or with --check, fail if it is out of date."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTO = ROOT / "proto"
PUBLIC = PROTO / "llm/gateway/v1"
PROTOBUF = ["--python_out=.", "--pyi_out=."]
# The servers use protobuf, for its native parser. The client uses betterproto2, for dataclasses.
TARGETS = {
    # The long paths keep these apart from other libraries' files in protobuf's one registry.
    "proto/src/llm_proto/generated": [
        f"-I{PROTO}",
        *PROTOBUF,
        f"{PROTO}/llm/kvstore/v1/kvstore.proto",
        f"{PROTO}/llm/worker/v1/worker.proto",
    ],
    "packages/gateway/src/llm_gateway/rpc/generated": [
        f"-I{PUBLIC}",
        *PROTOBUF,
        f"{PUBLIC}/gateway.proto",
    ],
    "packages/client/src/llm_client/_generated": [
        f"-I{PROTO}",
        "--python_betterproto2_out=.",
        "--python_betterproto2_opt=client_generation=none,server_generation=none",
        f"{PUBLIC}/gateway.proto",
    ],
}


def generate(folder: Path, options: list[str]) -> None:
    # The plugin runs ruff, which must not find this repository's settings.
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], check=True, cwd=folder)
    shutil.rmtree(folder / ".ruff_cache", ignore_errors=True)
    if "--python_out=." in options:  # no file imports another, so they need no folders
        for path in list(folder.rglob("*_pb2.py*")):
            path.rename(folder / path.name)
        shutil.rmtree(folder / "llm", ignore_errors=True)
    (folder / "__init__.py").touch()


def contents(folder: Path) -> dict[Path, str]:
    paths = [*folder.rglob("*.py"), *folder.rglob("*.pyi")]
    return {path.relative_to(folder): path.read_text() for path in paths}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for target, options in TARGETS.items():
        with tempfile.TemporaryDirectory() as name:
            generate(fresh := Path(name), options)
            if not check:
                shutil.rmtree(ROOT / target, ignore_errors=True)
                shutil.copytree(fresh, ROOT / target)
            elif contents(fresh) != contents(ROOT / target):
                sys.exit(f"{target} is out of date. Run `make proto`.")


if __name__ == "__main__":
    main()
