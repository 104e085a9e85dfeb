"""Kernels for a GPU, printed as Triton."""
