"""The language models of `transformers`. Nothing here knows any one architecture.

`export.py` makes entry points that keep a model's cache as state, and `runtime/generating/` calls them.
"""
