"""The `gateway` command."""

import argparse
import sys
from contextlib import ExitStack
from typing import Any

from llm_gateway.fleet.local import LocalWorker
from llm_gateway.settings import GatewaySettings
from llm_proto import flags
from llm_proto.addresses import Address
from llm_proto.errors import SetupError
from llm_proto.settings import EngineSettings


def main() -> None:
    parser = argparse.ArgumentParser(prog="gateway", description="Throughline's API server.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "Serve a model over an OpenAI-compatible API."
    serve = commands.add_parser("serve", help=about, description=about, allow_abbrev=False)
    flags.add_flags(serve, {"gateway": GatewaySettings, "local worker": EngineSettings})
    try:
        _serve(flags.read_values(parser.parse_args(), [GatewaySettings, EngineSettings]))
    except SetupError as error:
        sys.exit(f"gateway: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _serve(values: dict[str, Any]) -> None:
    model = values["model"]
    settings, engine = flags.build(GatewaySettings, values), flags.build(EngineSettings, values)
    remote = [Address.parse(address) for address in settings.worker]
    unused = [flag for flag in flags.to_flags(engine) if not flag.startswith("--revision")]
    if remote and unused:
        raise SetupError(f"{unused[0]} has no effect with --worker. Give it to engine-worker.")
    with ExitStack() as stack:
        listener = stack.enter_context(Address(settings.host, settings.port).listen())
        local = None if remote else stack.enter_context(LocalWorker(model, engine))
        # Only now, so that these imports overlap with the worker's.
        from llm_gateway.server import serve

        serve(model, engine.revision, settings, listener, local or remote)
