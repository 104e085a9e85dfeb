"""The kernel IR and its transformations. Nothing here knows a target."""
