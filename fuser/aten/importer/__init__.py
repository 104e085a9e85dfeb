"""Turn a traced ATen graph into ours.

`importer` walks the ATen nodes and chooses a way for each: `fused`, `unfused`, `control_flow`, `extensions`, `losses`
or `rewrites`. Those share an `ImportState`, and do not import `importer`.
"""
