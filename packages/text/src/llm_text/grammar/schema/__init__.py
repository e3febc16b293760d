"""JSON Schema as a grammar: `reader`, then `solver`, then `layouts`, then `rules`."""
