"""The `fuserc` command. Each of its verbs is a module with a `run`, imported only when it is asked for."""
