"""Schedules and printers, one pair for each target."""
