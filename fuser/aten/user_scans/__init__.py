"""`associative_scan` with an elementwise combining function, as one op that has derivatives of any order."""

from fuser.aten.user_scans.op import SCAN
from fuser.aten.user_scans.recipes import Recipe
from fuser.aten.user_scans.tracing import generic_scans_as_one_op, scans_as_one_op

__all__ = ["SCAN", "Recipe", "generic_scans_as_one_op", "scans_as_one_op"]
