"""Compiles the grammars of requests, and follows outputs through them."""
