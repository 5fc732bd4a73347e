"""Finds a source's tensors: in safetensors or torch files, or in a shard folder."""
