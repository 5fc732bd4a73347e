"""Products with packed weights, norms and attention: in plain torch, and in Triton."""
