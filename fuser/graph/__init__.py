"""The graph IR: SSA values with symbolic shapes, how to build it, and the passes over it."""
