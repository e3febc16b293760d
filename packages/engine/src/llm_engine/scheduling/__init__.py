"""Decides which tokens each step computes, and in which blocks. It needs no torch."""
