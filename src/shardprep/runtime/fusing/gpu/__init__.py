"""The Triton kernels of fused layers. Only a model on an NVIDIA GPU imports them."""
