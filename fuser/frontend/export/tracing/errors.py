"""Turn the errors of `torch.export` into fuser's, with what the model's author can do about them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.torch_private.exported_programs import BAD_DECLARATIONS, UNTRACEABLE


@contextmanager
def explaining_export_errors() -> Iterator[None]:
    """An error in the model's own code is left as it is."""
    try:
        yield
    except BAD_DECLARATIONS as error:
        cause = " ".join(str(error).partition("Suggested fixes")[0].split())
        raise UsageError(f"torch.export refused the model or its dynamic sizes: {cause}") from error
    except UNTRACEABLE as error:
        raise UnsupportedError(f"torch.export cannot trace the model: {str(error).strip()}") from error
    except RuntimeError as error:
        if strange := re.match(r"Found <class '(.*?)'> in output", str(error)):
            raise UnsupportedError(
                f"the model returns a {strange[1]}, which cannot be saved. Return tensors and containers of them, and "
                "keep a cache in buffers; a `transformers` model returns none with use_cache=False"
            ) from error
        if not re.search(r"\bs\d+\b", str(error)):  # the name of a dynamic size
            raise
        raise UsageError(
            f"the model does not take the declared sizes: {str(error).strip()}. "
            "Dimensions that change together must all be declared dynamic"
        ) from error
