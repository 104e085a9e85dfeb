import pytest
import torch

import fuser


@pytest.fixture(autouse=True)
def inference(fresh_dynamo):
    with torch.no_grad():
        yield


@pytest.fixture
def since():
    """`since("graphs")` is how much that counter has grown during the test. "kernels" counts cache hits too."""
    before = fuser.stats()

    def grown(name):
        if name == "kernels":
            return grown("kernels_compiled") + grown("cache_hits")
        return getattr(fuser.stats(), name) - getattr(before, name)

    return grown
