"""`python -m llm_engine.heads` is the `engine-train-heads` command."""

from llm_engine.heads.cli import main

main()
