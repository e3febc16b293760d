"""The control plane of several ranks: their links to rank 0, and the messages on them."""
