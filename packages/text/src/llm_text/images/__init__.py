"""From the pictures in a request to the pixels and tokens that a model takes."""
