"""Schemas, tools, regular expressions and Lark, which llguidance compiles."""
