"""Builds the transformers model, and cuts it down to one rank's share."""
