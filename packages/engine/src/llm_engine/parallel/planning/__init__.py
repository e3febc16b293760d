"""The planner, which estimates each way to put a model on a machine."""
