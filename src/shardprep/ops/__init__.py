"""Products of float activations with weights that stay packed on the device."""
