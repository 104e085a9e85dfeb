"""The code generators. Each has its costs, its schedules and a printer of the loop IR."""
