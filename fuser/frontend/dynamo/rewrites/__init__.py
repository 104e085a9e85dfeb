"""Patterns around library calls that pay on whole models.

`attention` and `losses` match Dynamo's graph, so that gradients follow. The others match ATen nodes in the importer.
"""
