"""What the schemas of one grammar may cost together."""

import time

from llm_text.grammar.combine import Unenforceable

MAX_GRAMMAR_BYTES = 2**20
SECONDS = 0.8


class SchemaBudget:
    """Limits the CPU time and output size of rewriting schemas. Use it on one thread.

    Through references, a small schema can stand for a huge one.
    """

    def __init__(self) -> None:
        self._deadline = time.thread_time() + SECONDS
        self._written = 0

    def spend(self, written: int = 0) -> None:
        """Check both limits, before each piece of work. `written` is what the grammar grows by."""
        self._written += written
        if self._written > MAX_GRAMMAR_BYTES:
            raise Unenforceable("size", f"the grammar is over {MAX_GRAMMAR_BYTES:,} bytes")
        if time.thread_time() > self._deadline:
            raise Unenforceable("size", f"checking it takes over {SECONDS} s; simplify it")
