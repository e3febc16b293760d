"""What the HTTP and gRPC servers share: ports, API keys, TLS and the statuses of errors."""
