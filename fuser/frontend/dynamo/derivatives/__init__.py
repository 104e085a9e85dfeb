"""Derivatives beyond one plain backward pass: `create_graph=True`, batched gradients, `vmap` and dual tensors.

Eager's backward pass is a function of the results' gradients and of the tensors that its ops saved. We call those
tensors **recalled**, since a compiled forward pass saves other, fewer ones. Nothing here runs until such a derivative
is asked for, except that `names` labels what backward can recompute, and `held` notes each call's inputs. Then:

1. `tracing` traces Dynamo's graph again with its gradients, and `formulas` cuts out eager's backward pass, as ATen ops.
2. `recalling` computes the recalled tensors from what forward saved.
3. `passes` links them to the call's inputs in autograd's graph, and calls the formula on them.
4. `derived` compiles the formula like any user's function. So it has derivatives of its own, to any order.
"""
