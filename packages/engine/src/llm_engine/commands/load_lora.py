"""The command that reads a LoRA adapter on every rank.

Only rank 0 knows which adapters requests still hold. So the other ranks pin all that they read,
and after each load rank 0 tells them which to keep. No load can come between the two.
"""

from llm_engine.commands.base import CommandContext, handles
from llm_proto.adapters import Adapter
from llm_proto.commands import Command, LoadLora, LoraLoaded, Reply


class KeepLoras(Command[Reply], frozen=True):
    """Unpins every adapter but these."""

    digests: list[str]


@handles(LoadLora, when="beside_steps", on="all_ranks")
def load_lora(context: CommandContext, command: LoadLora) -> LoraLoaded:
    library, adapter = context.adapters, Adapter(command.digest, command.source, command.revision)
    if context.rank > 0:
        library.pin(adapter, library.read(adapter))
        return LoraLoaded()
    try:
        weights = library.read(adapter)
        context.other_replies()  # no request may find it before every rank has it
        library.add(adapter, weights)
    finally:
        context.execute(KeepLoras(library.digests))
    return LoraLoaded()


@handles(KeepLoras, when="beside_steps", on="all_ranks", internal=True)
def keep_loras(context: CommandContext, command: KeepLoras) -> Reply:
    context.adapters.unpin_all_but(command.digests)
    return Reply()
