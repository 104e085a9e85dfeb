"""Decide how a program runs: the order of its instructions, their streams, and when memory is freed or reused."""
