"""Print a target's programs as C."""
