"""The subcommands of `gateway`."""
