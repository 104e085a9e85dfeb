"""A program returns views of its caller's own tensors, and edits its caller's own containers."""

import copy
import dataclasses

import pytest
import torch
from torch import randn
from torch.export import Dim
from torch.testing import assert_close

import fuser

N = Dim("n", min=2, max=8)
LAYOUTS = (lambda: randn(5, 4), lambda: randn(4, 3).T, lambda: randn(7, 8)[1:, ::2])


def views(x):
    rest = x[x.shape[0] // 2 :].T.unsqueeze(0), x.chunk(2, 1)[1], x[0].unsqueeze_(1), x[:1].expand_as(x)
    return x, *rest, x.reshape(-1), x.contiguous(), x.T.contiguous(), x.float(), x.double(), x.clone()


def views_of_what_it_writes(x):
    first = x[0]
    return first, x.mul_(2), x[1:, 2].add_(1), x + 0


def placement(result, x):
    is_shared = result.untyped_storage() is x.untyped_storage()
    return is_shared and (result.stride(), result.storage_offset(), result is x)


@pytest.mark.parametrize("model", [views, views_of_what_it_writes])
def test_a_view_of_an_argument_is_a_view_of_the_callers_tensor(shipped, model):
    program = shipped(model, (randn(4, 4),), None, [{0: N}])
    for make in LAYOUTS:
        ours = make()
        eagers = copy.deepcopy(ours)
        got, want = program(ours), model(eagers)
        assert_close((got, ours), (want, eagers))
        for result, wanted in zip(got, want):
            assert bool(placement(result, ours)) == bool(placement(wanted, eagers))
        assert [placement(result, ours) for result in got[:5]] == [placement(result, eagers) for result in want[:5]]


def test_a_functional_program_returns_the_argument_that_it_writes():
    class Doubles(torch.nn.Module):
        def forward(self, x):
            return x.mul_(2)

    exported, x = torch.export.export(Doubles(), (randn(3),)).run_decompositions(), torch.ones(3)
    assert fuser.export(exported, targets="cpu")(x) is x
    assert_close(x, torch.full((3,), 2.0))


@dataclasses.dataclass
class Memory:
    h: torch.Tensor


torch.export.register_dataclass(Memory)


def test_the_callers_containers_are_edited(shipped):
    def step(x, batch, *, memory):
        batch["x"], batch["pair"], batch["name"] = batch["x"] + x, (x * 2, x.shape[0]), "done"
        batch["stack"][0] = batch["stack"].pop() + batch.pop("once")
        memory.h = memory.h + 1
        return x + 1

    def outcome(fn):
        torch.manual_seed(0)
        batch, memory = {"x": randn(3), "once": randn(3), "stack": [randn(3), randn(3)]}, Memory(randn(3))
        stack = batch["stack"]
        result = fn(randn(3), batch, memory=memory)
        assert batch.pop("name") == "done"
        assert batch["stack"] is stack
        return result, batch, memory.h

    batch = {"x": randn(3), "once": randn(3), "stack": [randn(3), randn(3)]}
    program = shipped(step, (randn(3), batch), {"memory": Memory(randn(3))})
    assert list(batch) == ["x", "once", "stack"]
    assert_close(outcome(program), outcome(step))


@pytest.mark.parametrize("old", [(randn(3), randn(3)), 1], ids=["pair", "number"])
def test_state_in_an_argument_is_replaced(old):
    def step(x, state):
        state["h"] = tuple(part + x for part in state["h"]) if isinstance(old, tuple) else state["h"] + 1
        return x * 2, state["h"]

    x, ours, eagers = randn(3), {"h": old}, {"h": old}
    assert_close((fuser.export(step, (x, {"h": old}), targets="cpu")(x, ours), ours), (step(x, eagers), eagers))


def test_a_list_that_is_only_appended_to_may_have_any_length(shipped):
    def logs(x, log):
        log.append(x.sum())
        return x * 2

    def reads_its_log(x, log):
        log.append(x.sum())
        return x * len(log)

    program, log, x = shipped(logs, (randn(3), [])), [], randn(3)
    program(x, log), program(x + 1, log)
    assert_close(log, [x.sum(), (x + 1).sum()])
    with pytest.raises(fuser.UsageError, match="'log' is a list of 2; expected a list of 0"):
        shipped(reads_its_log, (x, []))(x, log)


def test_an_error_says_which_writes_may_be_missing():
    program = fuser.export(lambda x, i: x.add_(1)[i], (randn(3), torch.tensor([0])), targets="cpu")
    with pytest.raises(IndexError) as raised:
        program(randn(3), torch.tensor([7]))
    assert "writes to the argument 'x' from before this error may be missing" in raised.value.__notes__[-1]
