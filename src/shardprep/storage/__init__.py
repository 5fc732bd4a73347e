"""Bytes at a location, read and written. Knows nothing of tensors."""
