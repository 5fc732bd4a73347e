"""The Triton kernels, which are imported only once `probe.has_triton` has been asked.

Triton launches on the thread's current GPU, so each launch first makes that its tensors' own.
Each also states `enable_fp_fusion`, whose default Triton is changing, with a warning.
"""
