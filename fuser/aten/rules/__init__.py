"""ATen ops written in primitives. Importing a module registers its rules."""

from fuser.aten.rules import (  # noqa: F401 (each registers its rules)
    activation_gradients,
    activations,
    attention,
    creation,
    diagonals,
    indexing,
    interpolation,
    losses,
    norm_gradients,
    norms,
    packed_products,
    padding,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    scans,
    scatters,
    shapes,
    special,
    window_gradients,
)
from fuser.aten.rules.registry import Unfusible, rule_for

__all__ = ["Unfusible", "rule_for"]
