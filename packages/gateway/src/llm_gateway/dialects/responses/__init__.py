"""The parts of OpenAI's Responses dialect: its tools, input items, output items and compaction."""
