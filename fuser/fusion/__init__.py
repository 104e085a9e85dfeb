"""Decide which stores of a graph share a kernel, and in what order the kernels and the unfused ops run."""
