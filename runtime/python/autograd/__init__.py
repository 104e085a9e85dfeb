"""Join a forward and a backward program to PyTorch's autograd."""
