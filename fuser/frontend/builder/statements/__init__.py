"""A graph's statements as its author wrote them, and their translation to primitives."""
