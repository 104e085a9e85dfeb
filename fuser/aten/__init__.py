"""ATen ops written in primitives. Importing a module registers its rules."""

from fuser.aten import activations, creation, indexing, norms, pointwise, pooling, reductions, shapes  # noqa: F401
from fuser.aten.registry import Unfusible, rule_for

__all__ = ["Unfusible", "rule_for"]
