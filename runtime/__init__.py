"""Programs, and everything that builds their kernels and runs them. Nothing here imports SymPy."""
