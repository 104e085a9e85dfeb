"""The `torch.compile` backend: tracing, the cache of programs, and repeated blocks."""
