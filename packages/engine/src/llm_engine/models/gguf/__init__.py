"""Reads the tensors of a GGUF model under the names, and in the order, of its original."""
