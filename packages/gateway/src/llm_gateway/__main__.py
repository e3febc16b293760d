"""`python -m llm_gateway` is the `gateway` command."""

from llm_gateway.cli import main

main()
