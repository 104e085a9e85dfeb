"""Triton is absent on some platforms and slow to import, so a target asks for it here before it uses the adapter."""

import importlib.util

from fuser.runtime.errors import UnsupportedError


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def require_triton(target: str) -> None:
    if not has_triton():
        raise UnsupportedError(
            f'target="{target}" needs Triton, which is not installed. Install it, or use target="cpu".'
        )
