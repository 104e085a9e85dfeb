"""What work costs on each kind of processor, so that passes can trade instructions, bytes and launches."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.graph.ir import Graph


@dataclass(frozen=True)
class Prices:
    """Instructions are counted for one element, in the units of `Elementwise.cost`."""

    instructions_per_byte: float  # how many run in the time that memory takes to move one byte
    storing_bytes: int  # the bytes that storing an element is taken to move
    launch_bytes: int  # the bytes that could be moved in the time that one more launch takes
    int64_conversion: float  # the instructions of a cast between int64 and a float
    row_gather: float  # the instructions of a read whose place in its row comes from a tensor
    costly_in_a_row: int  # A repeated value of so many instructions is stored. A CPU would find it with no vectors.
    read: int  # The times to read a byte and to write one, in any unit in which both are whole numbers.
    write: int
    tile_side: int  # the rows or columns of a product that one tile takes. Each tile computes its operands anew.

    @property
    def worth_storing(self) -> float:
        """A value that takes more instructions than this is stored, if it would otherwise be computed twice."""
        return self.storing_bytes * self.instructions_per_byte


# From an H100's data sheet. Storing is priced as writing a half-precision number, and a launch by what one block moves
# in its time.
GPU_PRICES = Prices(
    instructions_per_byte=9,
    storing_bytes=2,
    launch_bytes=1 << 16,
    int64_conversion=0,
    row_gather=1,
    costly_in_a_row=19,
    read=10,
    write=10,
    tile_side=64,
)

# Measured by tests/performance/prices.py on one core of an AMD EPYC with AVX-512. Reading a byte took 0.034 ns and
# writing one 0.039; an instruction of exp, sigmoid, tanh or erf 0.013 (the median); a launch with its allocation 870.
# Storing is priced as writing a float32 and reading it back. AVX2 has no vector instruction that converts int64, so
# such a cast is priced to be stored, and the loops that use its result still vectorise.
CPU_PRICES = Prices(
    instructions_per_byte=3,
    storing_bytes=8,
    launch_bytes=1 << 14,
    int64_conversion=24,
    row_gather=24,
    costly_in_a_row=20,
    read=10,
    write=11,
    tile_side=256,
)

LAUNCH_BYTES = GPU_PRICES.launch_bytes


def prices_for(graph: Graph, target: str) -> Prices:
    """`target` is the option. A graph with any tensor on a GPU is priced as a GPU's."""
    devices = (value.device.type for node in graph.nodes for value in node.outputs)
    return CPU_PRICES if target in ("auto", "cpu") and "cuda" not in devices else GPU_PRICES
