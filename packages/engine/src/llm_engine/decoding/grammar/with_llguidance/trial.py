"""Compiles the grammar on standard input, to show that it neither crashes nor takes too much.

It is run as a script, and imports only llguidance, so that it starts at once.
"""

import resource
import sys
import threading
from contextlib import suppress

import llguidance

SECONDS, MEMORY_BYTES = 5, 2**31
QUOTA = f"{SECONDS} s or {MEMORY_BYTES // 2**30} GiB"
_STACK_BYTES = 2**20  # less than any thread of a worker has
# Wider than its defaults, which refuse large enums and objects. Masks have a limit on their time.
LIMITS = llguidance.LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=10_000_000,
    step_max_items=2_000_000,
    max_grammar_size=2_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


def main() -> None:
    for kind, limit in ("CPU", SECONDS), ("CORE", 0), ("AS", MEMORY_BYTES):
        with suppress(ValueError):  # it is already lower
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))
    threading.stack_size(_STACK_BYTES)
    check = llguidance.LLMatcher.validate_grammar
    threading.Thread(target=check, args=[sys.stdin.read()], kwargs={"limits": LIMITS}).start()


if __name__ == "__main__":
    main()
