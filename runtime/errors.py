"""The three kinds of failure: the user's mistake, something we do not support, and our own bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class FuserError(Exception):
    """The base of every error that fuser raises on its own account."""


class UsageError(FuserError, ValueError):
    """A wrong option or input. The message says what was found and what was expected."""


class SizeError(UsageError, RuntimeError):
    """Sizes that contradict what a program knows. It is a RuntimeError too, as eager's would be."""


class EmptyStackError(UsageError, IndexError):
    """A pop from an empty stack. It is an IndexError too, as a list's would be."""


class UnsupportedError(FuserError):
    """A valid request that this machine or this version cannot serve. The message says what to do instead."""


class AutogradError(UnsupportedError, RuntimeError):
    """What a compiled backward cannot do. It is a RuntimeError too, as autograd's own are."""


class CompilerError(FuserError):
    """A bug in fuser."""


def unknown_here(what: str) -> UnsupportedError:
    """The error for a record, a field or an operator in a file that a later fuser must have written."""
    return UnsupportedError(f"{what}, which this version does not know; upgrade fuser")


@contextmanager
def naming_missing_packages(subject: str) -> Iterator[None]:
    """Around an import of fuser's own modules. `pip install --no-deps` leaves out the packages that they need."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) == "fuser":
            raise
        raise UnsupportedError(
            f"{subject} needs {package}, which is not installed; install it, or install fuser without --no-deps"
        ) from error
