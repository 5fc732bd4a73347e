"""Fast steps for a loaded model: fused layers, CUDA graphs, and the server's paged step."""
