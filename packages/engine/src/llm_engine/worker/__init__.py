"""The engine as a gRPC service."""
