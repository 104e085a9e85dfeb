"""Graphs made with no tracing: by `fuser.Builder`, or from text."""
