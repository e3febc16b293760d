"""The handlers of the engine's commands. Each module here is found without being listed."""
