"""Schemas, tools and regular expressions, which llguidance compiles."""
