"""The parts that families are made of. Each adds its tensors to a blueprint."""
