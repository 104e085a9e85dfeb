"""Passes over the graph. Each changes a graph in place and keeps its meaning. `fuser.pipeline` has their order."""
