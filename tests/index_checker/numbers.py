"""The stand-ins for data and for arithmetic, which a group and its kernel share. Every value is an int64 array."""

import math
import zlib

import numpy as np
import torch

GREATEST = 1 << 20  # stands for an infinity
FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
IDENTITIES = {"sum": 0, "prod": 1, "max": np.iinfo(np.int64).min, "min": np.iinfo(np.int64).max}
# Lowering writes, reorders or bounds these. Any other op may be any function of its operands.
EXACT = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "maximum": np.maximum,
    "minimum": np.minimum, "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.logical_not, "select": np.where,
    "abs": np.abs,
}  # fmt: skip


def hashed(name, *operands):
    mixed = np.int64(zlib.crc32(name.encode()))
    for each in operands:
        mixed = (mixed + each) * np.int64(0x2545F4914F6CDD1D)
        mixed ^= mixed >> 29
    return mixed >> 16


def element(buffer, offset):
    """Integers are small, so that most are good indices."""
    mixed = hashed(buffer.name, offset)
    return (
        mixed % 2
        if buffer.dtype == torch.bool
        else mixed % 2001 - 1000
        if buffer.dtype.is_floating_point
        else mixed % 7
    )


def constant(value):
    """Coarse, since a kernel may have rounded it."""
    if isinstance(value, int):
        return np.int64(value if abs(value) < GREATEST else math.copysign(GREATEST, value))
    if math.isnan(value) or (math.isfinite(value) and value % 1):
        return np.int64(7)
    return np.int64(max(min(value, GREATEST), -GREATEST))


def cast(value, dtype):
    return np.asarray(value != 0, np.int64) if dtype == torch.bool else value


def compute(name, operands, dtype):
    return cast(np.asarray(EXACT[name](*operands) if name in EXACT else hashed(name, *operands) % 61, np.int64), dtype)


def ordered(rows):
    """The parts of a sort, along the last dimension."""
    return np.sort(rows), np.argsort(rows, kind="stable")


def scanned(terms):
    """The parts of a scan with the user's function. Each depends on all the terms, and on their order."""
    return [np.cumsum(hashed(f"part {part}", *terms) % 7, -1) % 61 for part in range(len(terms))]
