"""Regular expressions with intersection and complement, over Unicode characters."""
