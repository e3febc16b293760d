"""The structure of a chat reply: reasoning, text and tool calls."""
