"""A compiled program as plain data, and its JSON. Nothing here imports PyTorch."""
