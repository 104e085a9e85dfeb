"""ATen ops written in primitives. Importing a module registers its rules."""

from fuser.aten import (  # noqa: F401
    activation_gradients,
    activations,
    creation,
    diagonals,
    indexing,
    losses,
    norm_gradients,
    norms,
    pointwise,
    pooling,
    reductions,
    shapes,
    special,
)
from fuser.aten.registry import Unfusible, rule_for

__all__ = ["Unfusible", "rule_for"]
