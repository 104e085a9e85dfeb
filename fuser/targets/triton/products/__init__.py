"""Matrix products on a GPU: loops around `tl.dot`. Start with `schedule.py`."""
