"""Products that have few rows, on a CPU: their weights are streamed through registers, and never packed."""
