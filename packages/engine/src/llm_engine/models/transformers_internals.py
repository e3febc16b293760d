"""All that the engine takes from transformers' internals, which any release of it may move."""

import sys


def masks_by_window(attention: type) -> bool:
    """Whether the family of this attention class builds a sliding-window mask.

    No config says so: many carry a `sliding_window` that their code ignores.
    """
    return hasattr(sys.modules[attention.__module__], "create_sliding_window_causal_mask")
