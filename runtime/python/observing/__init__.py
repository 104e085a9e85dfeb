"""Observers of a running program: the log, the check for NaN, and the profiler."""
