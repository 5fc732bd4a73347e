"""The shard folder format, which docs/format.md specifies."""
