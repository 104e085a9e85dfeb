"""Let a script use this checkout's `fuser` and `ptxsim`, whether or not fuser is installed."""

import sys
from importlib.metadata import entry_points
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def import_paths() -> list[str]:
    """The folders to import from. Where no package declares the backend, one of them does.

    Unlike `register_backend`, an entry point imports nothing until `torch.compile` asks for it, so
    start-up is timed as a user with an installed fuser would see it.
    """
    folders = [ROOT, ROOT / "tests"]
    if not entry_points(group="torch_dynamo_backends", name="fuser"):
        folders.append(HERE / "uninstalled")
    return [str(folder) for folder in folders]


def use_checkout() -> None:
    """Call before the first `torch.compile`, which reads the entry points only once."""
    sys.path[:0] = [path for path in import_paths() if path not in sys.path]


def is_on_the_mock() -> bool:
    """Whether this is a rehearsal under cudahost, where values and times mean nothing."""
    use_checkout()
    import cudahost

    return cudahost.is_loaded()
