"""Build a model ahead of time, into an archive that `fuser.runtime.archive` saves and runs.

`export.py` is the entry. `sources.py` has each entry point traced (`tracing/`) at the sizes that were declared
(`arguments/`), with its effects on the model and the caller (`state/`). `target_build.py` then compiles the graphs.
"""
