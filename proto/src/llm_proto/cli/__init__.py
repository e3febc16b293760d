"""What the commands share: flags, config files, the environment and supervision."""
