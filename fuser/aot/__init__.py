"""Build a model ahead of time, into an archive that `runtime.archive` saves and runs."""
