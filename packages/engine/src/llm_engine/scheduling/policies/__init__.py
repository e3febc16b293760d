"""The scheduling policies: who is served next, and how large a step may be."""
