"""Moves bytes from files to a device, fast."""
