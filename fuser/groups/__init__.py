"""OpLoweringGroups: what fusion planning produces, and lowering consumes."""
