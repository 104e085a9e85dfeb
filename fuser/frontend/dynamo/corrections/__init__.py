"""Checks and corrections of the graph that Dynamo made, where tracing it as it is would differ from eager."""
