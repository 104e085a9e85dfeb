"""Differentiate a loop by hand, with graphs from `fuser.Builder`.

The loop repeats `h = tanh(h @ w)` until `h` is small, so the number of iterations depends on the data. The forward
program pushes each iteration's values on a stack, and the backward program pops them in reverse order.
"""

import torch

import fuser


def build_forward():
    g = fuser.Builder()
    x, w = g.input("x", ["batch", "width"]), g.input("w", ["width", "width"])
    tape = g.new_stack()

    def step(h):
        after = g.tanh(h @ w)
        g.push(tape, h, after)
        return after

    (h,) = g.while_loop(lambda h: g.sum(g.square(h)) > 0.01, step, (x,))
    return fuser.build(g.finish(h, tape))


def build_backward():
    g = fuser.Builder()
    grad, w = g.input("grad", ["batch", "width"]), g.input("w", ["width", "width"])
    tape, state = g.stack_input("tape"), g.tensor_type(["batch", "width"])

    def step(grad_h, grad_w):
        before, after = g.pop(tape, state, state)
        inner = grad_h * (1 - g.square(after))
        return inner @ g.t(w), grad_w + g.t(before) @ inner

    return fuser.build(g.finish(g.while_loop(lambda *_: g.depth(tape) > 0, step, (grad, g.zeros_like(w)))))


torch.manual_seed(0)
x, w = torch.randn(4, 16, requires_grad=True), (torch.randn(16, 16) / 8).requires_grad_()

result, tape = build_forward()(x, w)
print(f"{len(tape)} iterations")
gradients = build_backward()(torch.ones_like(result), w, tape)

h = x
while h.square().sum() > 0.01:
    h = torch.tanh(h @ w)
torch.testing.assert_close((result, *gradients), (h, *torch.autograd.grad(h.sum(), (x, w))))
print("the result and the gradients match autograd's")
