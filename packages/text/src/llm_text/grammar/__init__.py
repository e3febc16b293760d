"""Lowers each kind of constraint to one form, xgrammar's structural tags, which workers compile."""
