import torch


def test_softmax(target):
    report = target.check(lambda x: x.softmax(-1), torch.randn(3, 5), dynamic=None)
    assert len(report.launches) == 1
