"""What a model is served for: generating tokens, or embedding."""
