"""A forward pass over the tokens of many sequences, whose keys and values lie in pages."""
