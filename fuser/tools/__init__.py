"""Tools for people: explain, verify, profile and the `fuserc` command."""
