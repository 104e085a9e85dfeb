"""Build and launch Triton kernels, on a GPU or in Triton's interpreter. Triton is imported only on demand."""
