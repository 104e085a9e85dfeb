"""A last linear layer and its cross-entropy as one op, which never holds all the logits at once.

`matching` finds the pattern in the functional ATen graph that Dynamo and export both trace to. `op` has the op and its
derivative, in primitives.
"""
