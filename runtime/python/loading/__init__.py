"""Run an archive on PyTorch tensors: choose a target, place the weights, and make the executors."""
