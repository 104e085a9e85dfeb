"""Native kernels for a CPU, printed as C."""
