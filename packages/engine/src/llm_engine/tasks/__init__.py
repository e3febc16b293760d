"""The tasks that a model is served for, one to a module."""
