"""Size expressions, what is known about them, and the index arithmetic built on them."""
