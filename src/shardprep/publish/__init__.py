"""Sends shards to the Hub, with a model card."""
