"""From a graph to kernels: what to keep in memory, what shares a kernel, and in which loops."""
