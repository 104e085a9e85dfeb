"""Build C kernels into shared libraries, and load them."""
