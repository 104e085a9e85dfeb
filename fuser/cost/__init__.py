"""The cost model: what a GPU has, what a kernel asks of it, and the prices that planning goes by."""
