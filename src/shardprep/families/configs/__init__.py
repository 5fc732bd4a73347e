"""What config.json means to transformers, and which configs it would reject."""
