"""The KV store. Its public surface is the `kvstore` command."""

__all__: list[str] = []
