"""A GPU's schedule: the tile that a program holds, and how programs cover the kernel's axes.

Each dimension of the tile is some of the kernel's axes flattened into one. The last is usually the 16 bytes that a
thread moves at once. `schedules/` chooses all this, and `writer.py` turns the choice into loops.

The schedules' constants come from instruction, register and sector counts for an H100. They are not measured on a GPU.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, replace

from fuser.groups.buffer import Buffer
from fuser.kernel.ir import KernelIR
from fuser.kernel.tiling import AlignedRows
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis
from fuser.symbolic.sizes import Size
from fuser.targets.triton import registers
from fuser.targets.triton.chips import Chip

WARP = 32  # threads


class Role(enum.Enum):
    GRID = "each program takes one block"
    STRIP = "a program loops over some of the blocks, though the axis is not reduced"
    OUTER = "reduced, by a loop around that of the ROW dimension"
    ROW = "reduced, by a loop or by holding all of it"
    VECTOR = "one thread holds all of it"


@dataclass(frozen=True)
class TileDimension:
    name: str
    axis: Axis
    block: int
    role: Role
    # Triton lays threads along a tile's last dimensions first, and then warps along the others. To keep the dimensions
    # before this one inside a warp, its block is cut into so many parts, which make a new first dimension.
    warp_parts: int = 1


@dataclass(frozen=True)
class TileSchedule:
    label: str
    kernel: KernelIR  # with one axis for each dimension
    dimensions: tuple[TileDimension, ...]
    warps: int
    aligned: frozenset[Buffer]
    chip: Chip
    wide: bool = False  # It has 64-bit indices.
    looped: bool = False  # It loops over a row. Otherwise it holds the row in registers from one sweep to the next.
    pieces: int = 1  # how many neighbouring blocks of the ROW dimension it works on at once
    ragged: AlignedRows | None = None  # A row's head and tail are then one more piece, of single elements.
    share: Size | None = None  # how much of a row one program takes, if several share it
    most_shares: int = 1
    most_rows: int = 0  # a bound on the programs that there would be with no sharing

    def dimension(self, role: Role) -> TileDimension | None:
        """The last with that role."""
        return next((each for each in reversed(self.dimensions) if each.role is role), None)

    def with_block(self, dimension: TileDimension, block: int) -> TileSchedule:
        changed = (replace(each, block=block) if each is dimension else each for each in self.dimensions)
        return replace(self, dimensions=tuple(changed))

    @property
    def shares(self) -> Size:
        row = self.dimension(Role.ROW)
        return sizes.ceildiv(row.axis.extent, self.share) if row and self.share else 1

    @property
    def columns(self) -> int:
        """How many rows' results one program has."""
        return math.prod(each.block for each in self.dimensions if each.axis not in self.kernel.reduced)

    @property
    def registers(self) -> int:
        vector = self.dimension(Role.VECTOR)
        elements = self.pieces * math.prod(each.block for each in self.dimensions) // (WARP * self.warps)
        words = registers.per_element(self.kernel, not self.looped, vector.block if vector else 1)
        return registers.estimate(words, elements)


def power_of_two(size: Size, most: int) -> int:
    """The least that covers `size`, up to `most`."""
    return min(1 << max(size - 1, 0).bit_length(), most) if isinstance(size, int) else most
