"""Keeps a replica's ranks in the same calls, on the same inputs and random draws."""
