"""Calibrates int4 weights on text that the model writes itself, and caches them."""
