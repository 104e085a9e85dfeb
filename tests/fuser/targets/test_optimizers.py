"""A compiled `optimizer.step()`."""

import pytest
import torch
from torch import optim

SHAPES = [(7,), (5, 8), (7,), (), (3, 2, 4)]
OPTIMIZERS = {
    "SGD": lambda *args, **how: optim.SGD(*args, momentum=0.9, nesterov=True, weight_decay=0.1, **how),
    "Adam": lambda *args, **how: optim.Adam(*args, amsgrad=True, weight_decay=0.1, **how),
    "AdamW": optim.AdamW,
}


@pytest.mark.parametrize("foreach", [False, True], ids=["single", "foreach"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_eagers_under_a_schedule_with_nothing_unfused(target, name, foreach):
    start = [torch.randn(shape, device=target.device) for shape in SHAPES]
    ours, theirs = ([each.clone().requires_grad_() for each in start] for _ in range(2))
    compiled, eager = (
        OPTIMIZERS[name](each, lr=0.1 if foreach else torch.tensor(0.1), foreach=foreach) for each in (ours, theirs)
    )
    # Dynamo would trace again for each value of a float, and PyTorch's `foreach` forms take no tensor on the CPU.
    schedules = [optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (compiled, eager) if not foreach]
    step = target.compile(compiled.step, fullgraph=False)
    for _ in range(4):
        for mine, other in zip(ours, theirs):
            mine.grad = other.grad = torch.randn_like(mine)
        step()
        eager.step()
        for schedule in schedules:
            schedule.step()
    torch.testing.assert_close(ours, theirs)
    # Dynamo moves the count of steps to the parameters' GPU, where eager keeps it on the CPU.
    torch.testing.assert_close(*(each.state_dict()["state"] for each in (compiled, eager)), check_device=False)
    assert len(step.report.compilations) == 1 + (name == "SGD")  # Its first step makes the momentum.
    assert not step.report.unfused, str(step.report)
