"""Tensors computed from other tensors as they stream."""
