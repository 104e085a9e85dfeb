"""Forward convolutions, as products over windows.

They are imported as calls, like their gradients, and so are checked, saved and partitioned as those are. Only then does
`generate_convolutions` replace them: by that time it is known which weights are frozen.
"""

from fuser.aten.convolutions.generation import generate_convolutions

__all__ = ["generate_convolutions"]
