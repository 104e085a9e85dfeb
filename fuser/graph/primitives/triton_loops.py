"""Triton for the elementwise primitives that have a loop. Their C is in fuser/targets/c/include/iterations.h.

A whole tile loops until its last lane is done. Asking whether it is makes the threads wait for each other, so that is
done only every few steps. Adding a tile of one zero lets the same code serve scalars.
"""

GCD = """@triton.jit
def gcd(x, y):
    x, y = tl.broadcast(x, y)
    while tl.max((x != 0).to(tl.int32) + tl.zeros((1,), tl.int32)) > 0:
        for _ in tl.static_range(4):
            x, y = y % tl.where((x == 0) | (x == -1), 1, x), tl.where(x == 0, y, x)
    return y
"""

WHOLE_POWER = """@triton.jit
def whole_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    power = base * 0 + 1
    while tl.max((exponent > 0).to(tl.int32) + tl.zeros((1,), tl.int32)) > 0:
        for _ in tl.static_range(8):
            power = tl.where((exponent & 1) != 0, power * base, power)
            base, exponent = base * base, exponent >> 1
    return power
"""

POLYNOMIAL = """@triton.jit
def polynomial(n, first, a, a_step, c, c_step, d_step):
    last, _ = tl.broadcast(first, n + a + a_step)
    before = tl.where(last == last, 1, 1).to(last.dtype)
    k, end = tl.full((), 1, tl.int64), n.to(tl.int64)
    while tl.max(((k < end) & (last == last)).to(tl.int32) + tl.zeros((1,), tl.int32)) > 0:
        for step in tl.static_range(4):
            at = k.to(last.dtype)
            following = (a + a_step * at) * last - (c + c_step * at) * before
            following = tl.where(d_step == 0, following, following / (1 + d_step * at))
            before, last = last, tl.where(k < end, following, last)
            k += 1
    return tl.where(n == 0, 1, last)
"""
