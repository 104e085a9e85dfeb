import pytest
import torch


@pytest.fixture(autouse=True)
def inference(fresh_dynamo):
    with torch.no_grad():
        yield
