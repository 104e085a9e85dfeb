"""What schedules need to know of a GPU."""

from __future__ import annotations

from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Chip:
    multiprocessors: int
    l2_bytes: int
    most_warps: int  # on one multiprocessor
    shared_bytes: int  # the most shared memory that one program can have
    has_float8: bool = True  # It converts 8-bit floats, and its tensor cores take them.
    has_warp_groups: bool = False  # Its tensor cores read operands from shared memory, for four warps at once.
    tensor_columns: int | None = None  # of the tensor memory in which it keeps a product's sums, if it has that
    registers: int = 1 << 16  # of one multiprocessor

    def resident_warps(self, warps: int, registers: int) -> int:
        """On one multiprocessor, of programs with so many warps, whose threads have so many registers."""
        fit = self.registers // (32 * -(-registers // 8) * 8)  # They are given out in eights.
        return min(min(fit, self.most_warps) // warps, 32) * warps

    def resident_programs(self, warps: int, registers: int) -> int:
        return self.multiprocessors * max(self.resident_warps(warps, registers) // warps, 1)


# A typical card of each kind, for building without one.
CHIPS = {
    "sm_80": Chip(108, 40 * MIB, 64, 163 * KIB, has_float8=False),
    "sm_86": Chip(72, 6 * MIB, 48, 99 * KIB, has_float8=False),
    "sm_89": Chip(142, 96 * MIB, 48, 99 * KIB),
    "sm_90": Chip(132, 50 * MIB, 64, 227 * KIB, has_warp_groups=True),
    "sm_100": Chip(148, 126 * MIB, 64, 227 * KIB, has_warp_groups=True, tensor_columns=512),
    "sm_120": Chip(170, 96 * MIB, 48, 99 * KIB),
}
