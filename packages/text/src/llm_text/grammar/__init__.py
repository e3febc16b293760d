"""Lowers each kind of constraint to a grammar that workers compile."""
