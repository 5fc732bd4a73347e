"""Serving shards: the only importer of transformers and deepspeed."""
