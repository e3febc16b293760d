"""`python -m llm_kvstore`."""

from llm_kvstore.cli import main

main()
