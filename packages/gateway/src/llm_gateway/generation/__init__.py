"""Runs a parsed request on the fleet, and decodes its tokens into deltas."""
