"""What an entry point may be called with: the declared sizes, the layouts, and which of them the traces cover."""
