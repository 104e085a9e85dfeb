"""Print a plan as straight-line Python."""
