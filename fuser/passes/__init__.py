"""Passes over the graph. Each keeps its meaning, so every front end can share them."""
