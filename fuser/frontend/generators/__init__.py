"""`fuser.export_generator`: a `transformers` model as entry points that keep its cache as state.

Nothing here knows any one architecture. `runtime/generating/` calls the entry points.
"""
