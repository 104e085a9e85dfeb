"""From kernels and unfused ops to a program."""
