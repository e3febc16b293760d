"""Fail if a .proto file has lost or changed anything that `proto/released.txt` records.

`--record` first adds what is new. Nothing is ever taken out of that file.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf import descriptor_pb2 as pb

Field = pb.FieldDescriptorProto


def facts(root: Path) -> set[str]:
    """All that a program built on these files can depend on, a line for each."""
    with tempfile.NamedTemporaryFile() as output:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{root}", f"-o{output.name}"]
        subprocess.run([*protoc, *root.glob("llm/**/*.proto")], check=True)
        files = pb.FileDescriptorSet.FromString(output.read()).file
    found = set[str]()
    for file in files:
        found.update(_types(file.package, file.message_type, file.enum_type))
        for service in file.service:
            for rpc in service.method:
                takes = "stream " * rpc.client_streaming + rpc.input_type[1:]
                gives = "stream " * rpc.server_streaming + rpc.output_type[1:]
                found.add(f"{file.package}.{service.name}.{rpc.name}({takes}) returns {gives}")
    return found


def _types(
    scope: str, messages: Iterable[pb.DescriptorProto], enums: Iterable[pb.EnumDescriptorProto]
) -> Iterator[str]:
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        yield (name := f"{scope}.{message.name}")
        yield from _types(name, message.nested_type, message.enum_type)
        for field in message.field:
            kind = field.type_name[1:] or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == Field.LABEL_REPEATED or field.proto3_optional:
                kind = f"{'optional' if field.proto3_optional else 'repeated'} {kind}"
            elif field.HasField("oneof_index"):
                kind += f" in {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parent / "../proto")
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    path, now = args.root / "released.txt", facts(args.root.resolve())
    released = set(path.read_text().splitlines())
    if lost := sorted(released - now):
        sys.exit("\n  ".join(["A breaking change. These must stay as they are:", *lost]))
    if args.record:
        path.write_text("".join(f"{fact}\n" for fact in sorted(now)))
    elif now != released:
        sys.exit(f"{path.name} lacks what is new. Run `make proto`.")


if __name__ == "__main__":
    main()
