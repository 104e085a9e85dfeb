"""Kernels that compute scores with one product, and use them at once in sums and further products."""
