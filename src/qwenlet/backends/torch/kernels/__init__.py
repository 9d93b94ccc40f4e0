"""Triton kernels, for CUDA. Their code has no types."""
