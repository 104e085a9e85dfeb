"""Bind a program to weights that do not change: what depends on them alone is done once."""
