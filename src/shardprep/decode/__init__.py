"""`cuda_graph=True`: the decoding steps of `generate`, replayed as CUDA graphs."""
