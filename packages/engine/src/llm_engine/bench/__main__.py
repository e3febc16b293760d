"""`python -m llm_engine.bench` is the `engine-bench` command."""

from llm_engine.bench.cli import main

main()
