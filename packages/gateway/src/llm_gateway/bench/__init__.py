"""The load generator, and the tuner that is built on it."""
