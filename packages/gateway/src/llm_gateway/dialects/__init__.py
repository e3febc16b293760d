"""API dialects. Each only translates: a request to a generation, and its events to a reply."""
