"""From a graph to groups: what to keep in memory, what shares a kernel, and in which loops."""
