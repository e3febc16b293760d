"""Compiles grammars with xgrammar, in processes that may crash or be killed."""
