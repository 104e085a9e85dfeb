"""The pytest plugin for a run on the mock: a test of the GPU is judged by all but the values on the device.

`assert_close` still compares structure, types, shapes and devices. A test that looks at values in another way has the
mark `needs_values`. It runs as far as it can, and may fail an assertion.
"""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from cudahost import avoid_cudnn, forget_values

_assert_close, _repr = torch.testing.assert_close, torch.Tensor.__repr__


def assert_close(actual, expected, **how):
    def blank(t):
        """Its value stands for its device."""
        return torch.full(t.shape, t.is_cuda and how.get("check_device", True), dtype=t.dtype)

    _assert_close(*tree_map_only(torch.Tensor, blank, (actual, expected)), **how)


def without_values(t, **how):
    """Printing selects elements on the device. Their count would be garbage, and can fill the host's memory."""
    return f"tensor(..., size={list(t.shape)}, dtype={t.dtype}, device={t.device})" if t.is_cuda else _repr(t, **how)


def pytest_configure(config):
    avoid_cudnn()
    torch.Tensor.__repr__ = without_values
    torch.testing.assert_close = assert_close  # before the tests import it


def pytest_runtest_setup(item):
    forget_values()


def pytest_collection_modifyitems(items):
    failures = AssertionError, pytest.fail.Exception
    for item in items:
        if item.get_closest_marker("cuda") and item.get_closest_marker("needs_values"):
            item.add_marker(pytest.mark.xfail(reason="needs the device's values", raises=failures, strict=False))
