"""The primitive ops that kernels are made of, each defined in one table row."""
