"""Turns logits into tokens and logprobs: sampling state, grammars and speculative decoding."""
