"""Trace an entry point into functional ATen graphs, one for each case of its sizes, and collect its weights."""
