"""The kernel IR, the lowering of a group to it, and its transformations. Nothing here knows a target."""
