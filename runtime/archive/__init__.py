"""A program that was built ahead of time: its file, and running it with no compiler. docs/format.md is the format."""
