"""From groups to built kernels, side by side."""
