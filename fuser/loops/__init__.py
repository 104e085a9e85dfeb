"""The loop IR, which says how a kernel is walked, and the parts of schedules that targets share."""
