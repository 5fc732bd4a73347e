"""The Triton kernels. Only a product on an NVIDIA GPU imports them.

Every launch states `enable_fp_fusion`, whose default Triton is changing, with a warning.
"""
