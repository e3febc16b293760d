"""The KV cache as the scheduler sees it: specs, blocks and prefix caching."""
