"""Makes a rank's process take the files of `handlers/` for part of `llm_engine/commands/`."""

from pathlib import Path

from llm_engine import commands

commands.__path__.append(str(Path(__file__).parent / "handlers"))
