"""The ways in: `torch.compile`, export, and the Builder. Each produces a graph."""
