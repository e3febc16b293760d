"""Checks on untrusted values: their types and ranges, and the depth of JSON."""
