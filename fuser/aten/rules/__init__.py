"""ATen ops written in primitives. Importing a module registers its rules."""

from fuser.aten.rules import (  # noqa: F401 (each registers its rules)
    activation_gradients,
    activations,
    antialiasing,
    attention,
    bessel,
    creation,
    diagonals,
    distances,
    grouped_products,
    indexing,
    interpolation,
    losses,
    norm_gradients,
    norms,
    ordering,
    packed_products,
    padding,
    pointwise,
    polynomials,
    pooling,
    products,
    random,
    reductions,
    sampling,
    scans,
    scatters,
    shapes,
    special,
    window_gradients,
)
from fuser.aten.rules.registry import Unfusible, rule_for

__all__ = ["Unfusible", "rule_for"]
