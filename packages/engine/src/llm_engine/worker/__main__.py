"""`python -m llm_engine.worker` is the `engine-worker` command."""

from llm_engine.worker.cli import main

main()
