"""Fewer and larger kernels for a loaded model, on the same weights."""
