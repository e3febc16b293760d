"""The features that take part in scheduling."""
