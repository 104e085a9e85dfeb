"""Spell out what the microkernels of coded.h read, in place of the loads that stand for a coded weight."""

import torch

from fuser.kernel import ir
from fuser.kernel.body import Body
from fuser.symbolic.index import divide, extent_of


def _element(body, weight, place, depth):
    def split(index, by):
        quotient = divide(index, by, body.facts)
        return quotient, index - quotient * by

    def load(buffer, line):
        return body.add(ir.Load(dtype=buffer.dtype, buffer=buffer, index=line * 16 + lane))

    def constant(value, dtype=torch.int32):
        return body.constant(value, dtype)

    column, term = split(place, depth)
    strip, lane = split(column, 16)
    row = strip * depth + term
    line, field = split(row, weight.terms_of_an_element)
    value, group = load(weight.codes, line), split(row, weight.group)[0]
    if weight.terms_of_an_element > 1:
        bits = body.compute(
            "mul", body.cast(body.add(ir.Position(dtype=torch.int64, index=field)), torch.int32), constant(4)
        )
        on_top = body.compute("shift_left", value, body.compute("sub", constant(28), bits))
        value = body.compute("shift_right", on_top, constant(28))
    value = body.cast(value, torch.float32)
    if weight.zeros:
        zero = body.compute("sub", body.cast(load(weight.zeros, group), torch.float32), constant(128, torch.float32))
        value = body.compute("sub", value, zero)
    return body.compute("mul", value, body.cast(load(weight.scales, group), torch.float32)) if weight.scales else value


def as_decoded(coded):
    kernel = coded.products.kernel
    depths = {op.args[1]: extent_of(op.axes) for op in kernel.contracts.values()}
    body, moved = Body(kernel.facts), {}
    for ref, op in enumerate(kernel.body):
        is_weight = ref in depths
        moved[ref] = (
            _element(body, coded.weights[op.buffer], op.index, depths[ref]) if is_weight else body.copy(op, moved)
        )
    return body.finish(kernel)
