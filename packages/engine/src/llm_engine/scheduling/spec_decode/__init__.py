"""The scheduler's part in speculative decoding: how many draft tokens each sequence gets."""
