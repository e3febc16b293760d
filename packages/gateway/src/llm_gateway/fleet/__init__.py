"""The workers as a gateway sees them: links, routing, handoff, and those that it starts."""
