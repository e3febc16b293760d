"""The KV cache as the scheduler sees it: blocks, prefix caching and transfers."""
