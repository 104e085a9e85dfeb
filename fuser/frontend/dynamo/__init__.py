"""The `torch.compile` front end.

`compile` has Dynamo trace a Python frame, and Dynamo hands its graph to `backend`. That looks in the `cache`. On a
miss, `corrections` change the graph, `repeats` shortens it, and `aot` has it traced to ATen ops and
compiled. `calling` wraps the programs that come out, and `derivatives` differentiates them again.
"""
