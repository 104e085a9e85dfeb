"""The symbolic sizes of one trace, and what is assumed about them."""
