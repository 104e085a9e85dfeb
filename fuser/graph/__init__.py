"""The graph IR: SSA values with symbolic shapes, and how to build, print and verify it."""
