"""The executor, which runs a program in Python on PyTorch tensors."""
