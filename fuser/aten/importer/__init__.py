"""Turn a traced ATen graph into ours.

`importer` walks the ATen nodes and chooses a way for each: `fused`, `unfused`, `control_flow`, `extensions`, `losses`,
`attention` or `flex`. Those share an `ImportState`, and do not import `importer`.
"""
