"""What the gateway tells of its requests: logs, metrics and traces."""
