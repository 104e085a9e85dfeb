"""Rewrites of Dynamo's graph that steer attention into PyTorch's fused call, before autograd takes it apart.

They are tied to that library call, so they are not passes on our graph, and export and built graphs do not get them.
Their kin that can wait for ATen ops are in `fuser.aten.importer.rewrites`.
"""
