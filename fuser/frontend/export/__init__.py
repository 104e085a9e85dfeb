"""Build a model ahead of time, into an archive that `fuser.runtime.archive` saves and runs."""
