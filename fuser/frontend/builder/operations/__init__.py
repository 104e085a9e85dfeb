"""The ops that a statement can name, and the primitives or calls that each becomes."""
