"""The ranks, keeping them in step, and the transformers model with its layers cut."""
