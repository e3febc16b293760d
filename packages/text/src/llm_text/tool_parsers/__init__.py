"""The formats in which models write tool calls: one `ToolParser` for each."""
