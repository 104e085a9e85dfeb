"""The ways in: `torch.compile`, and the graphs that it hands over."""
