"""An independent check of the compiler's index arithmetic: does each kernel read the elements that its group means?

Small integers stand in for the sizes. Each element in memory holds a hash of its address, and arithmetic is done on
64-bit integers, where a sum has one value in any order. The group is then evaluated with NumPy's own index arithmetic,
the kernel with the indices that the compiler made, and the two must store the same numbers at the same places.

    with index_checker.watching():
        ...  # A kernel that fails the check fails to compile.
"""

from index_checker.check import WrongIndex, counts, watching

__all__ = ["WrongIndex", "counts", "watching"]
