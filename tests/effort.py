"""How many cases the property tests try. THROUGHLINE_EFFORT multiplies their number."""

import os

from hypothesis import HealthCheck, settings

EFFORT = int(os.environ.get("THROUGHLINE_EFFORT", "1"))


def seeded(examples, **options):
    return settings(
        max_examples=examples * EFFORT,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        **options,
    )
