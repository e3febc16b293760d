"""Connections between our processes: addresses, gRPC set-up and authentication."""
