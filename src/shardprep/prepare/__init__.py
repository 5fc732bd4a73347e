"""From what a checkpoint holds to the tensors that will be cut."""
