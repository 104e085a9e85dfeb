import pytest


@pytest.fixture(autouse=True)
def _fresh(fresh_dynamo):
    pass
