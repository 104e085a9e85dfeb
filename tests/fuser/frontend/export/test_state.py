"""What a model keeps between calls, a program keeps too, or it is refused. Exporting changes nothing in the model."""

import collections
import copy
import functools
import types

import numpy
import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close

import fuser

N = Dim("n", min=2, max=8)


class Holder(nn.Module):
    """`step(self, x)`, with places of every kind to keep things in."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.zeros(3))
        self.weight = nn.Parameter(torch.ones(3))
        self.plain, self.count = torch.zeros(3), torch.tensor(0)
        self.pair, self.items, self.named = (torch.zeros(3), torch.ones(3)), [torch.zeros(3)], {"a": torch.zeros(3)}
        self.inner = types.SimpleNamespace(total=torch.zeros(3), calls=0)
        self.window = collections.deque([torch.zeros(3), torch.ones(3)], maxlen=2)
        self.calls, self.cache, self.array, self.seen = 0, None, numpy.zeros(1), set()

    def forward(self, x):
        return self.step(self, x)


def contents(model):
    own = {name: each for name, each in vars(model).items() if not name.startswith("_")}
    return repr((own, model.state_dict()))


def cases(*steps, quick):
    return [pytest.param(step, marks=() if step in quick else pytest.mark.slow, id=step.__name__) for step in steps]


def returns_the_old(m, x):
    old, m.total = m.total, m.total + x.sum(0)
    return old


def assigns_data(m, x):
    old = m.total[:2]
    m.total.data = m.total + x.sum(0)
    return m.total * 1, old * 1


def writes_data(m, x):
    m.weight.data.mul_(2)
    m.total.data += x.sum(0)
    m.plain.data[0] = x[0, 0]
    return m.total * m.weight + m.plain


def writes_attributes(m, x):
    m.count += 1
    m.named["a"].add_(x.sum(0))
    return m.named["a"] * m.count


def assigns_attributes(m, x):
    m.plain, m.count, m.inner.total = m.plain + x.sum(0), m.count + 1, m.inner.total + m.plain
    return m.inner.total * m.count


def assigns_in_containers(m, x):
    m.pair, m.items[0] = (m.pair[1], m.pair[0] + x.sum(0)), m.items[0] + m.pair[0]
    m.window.append(x[0] * 2)
    return m.items[0] + m.window[0]


def assigns_only_a_pair(m, x):
    m.pair = m.pair[1], m.pair[0] + x.sum(0)
    return m.pair[1] * 2


def counts_for_nobody(m, x):
    m.calls += 1
    m.cache = x * 2
    return x + 1


def caches_a_table(m, x):
    if m.cache is None:
        m.cache = torch.arange(3) * m.weight + torch.tensor([1.0, 2, 3])
    return x + m.cache


def caches_by_size(m, x):
    if m.cache is None or m.cache.shape[0] != x.shape[0]:
        m.cache = torch.arange(x.shape[0])[:, None]
    return x + m.cache


def grows_a_table(m, x):
    if x.shape[0] > m.calls:
        m.calls, m.cache = x.shape[0], torch.arange(x.shape[0]).cos()
    return x + m.cache[: x.shape[0], None]


def counts_beside_a_branch(m, x):
    m.calls += 1
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def keeps_a_log(m, x):
    m.items.append(x.sum(0))
    m.items += [x.shape[0]]
    return x + 1


def installs_a_hook(m, x):
    if not m.calls:
        m.calls = m.register_forward_pre_hook(lambda *_: None) and 1
    return x + 1


@functools.cache
def table(size):
    return torch.arange(size)


def uses_a_functions_cache(m, x):
    return x + table(3) if x.shape[0] == 5 else x * table(3)


def hands_out_its_state(m, x):
    if x.shape[0] == 5:
        m.total = m.total + x[0]
    return m.total


def keeps_a_result_beside_state(m, x):
    m.total.add_(x.sum(0))
    m.cache = m.total * 2
    return m.cache + x[x > 0].sum()


@pytest.mark.parametrize(
    "step",
    cases(
        *(returns_the_old, assigns_data, writes_data, writes_attributes, assigns_attributes, assigns_in_containers),
        *(counts_for_nobody, caches_a_table, caches_by_size, keeps_a_result_beside_state, assigns_only_a_pair),
        *(counts_beside_a_branch, grows_a_table, installs_a_hook, uses_a_functions_cache, hands_out_its_state),
        keeps_a_log,
        quick=(returns_the_old, assigns_data, assigns_in_containers, caches_a_table, assigns_only_a_pair, keeps_a_log),
    ),
)
def test_state_is_kept(shipped, step):
    model = Holder(step)
    before = contents(model)
    program = shipped(model, (randn(4, 3),), None, [{0: N}])
    assert contents(model) == before
    inputs = list(map(randn, [(4, 3), (2, 3), (5, 3), (5, 3)]))
    assert_close([program(x) for x in inputs], [model(x) for x in inputs])


def sets_a_flag(m, x):
    y, m.flag = x * (2 if getattr(m, "flag", False) else 1), True
    return y


def counts(m, x):
    m.inner.calls += 1
    return x * 2 if m.inner.calls > 100 else x


def adds_up_sizes(m, x):
    m.calls += x.shape[0]
    return x + m.calls


def remembers_a_size(m, x):
    y, m.calls = x * m.calls, x.shape[0]
    return y


def notices_a_smaller_size(m, x):
    y, m.calls = x * 2 if x.shape[0] < m.calls else x + 1, x.shape[0]
    return y


def rescales_its_table(m, x):
    if x.shape[0] > m.calls:
        m.calls, m.cache = x.shape[0], torch.arange(x.shape[0]) / x.shape[0]
    return x + m.cache[: x.shape[0], None]


def keeps_the_first(m, x):
    m.cache = x.sum(0) if m.cache is None else m.cache
    return x - m.cache


def keeps_noise(m, x):
    m.cache = randn(3) if m.cache is None else m.cache
    return x + m.cache


def keeps_old_state(m, x):
    m.cache = m.total * 1 if m.cache is None else m.cache
    m.total.add_(x.sum(0))
    return m.cache + x


def appends(m, x):
    m.items.append(x.sum(0))
    return sum(m.items)


def watches_its_log(m, x):
    m.items.append(x.sum(0))
    return x * 2 if len(m.items) > 100 else x


def grows(m, x):
    m.total = torch.cat([m.total, x[0]])
    return m.total * 1


def grows_data(m, x):
    m.total.data = x * 1
    return x + 1


def shares_and_writes(m, x):
    m.total.add_(x[0])
    y, m.plain = m.plain * 1, m.total
    return y


def writes_an_array(m, x):
    m.array += 1
    return x * float(m.array[0])


def fills_a_set(m, x):
    y = x * len(m.seen)
    m.seen.add("a")
    return y


@pytest.mark.parametrize(
    ("step", "name"),
    [
        *[(sets_a_flag, "flag"), (counts, "inner.calls"), (adds_up_sizes, "calls"), (remembers_a_size, "calls")],
        *[(keeps_the_first, "cache"), (keeps_noise, "cache"), (keeps_old_state, "cache"), (appends, r"items\.\d")],
        *[(grows, "total"), (grows_data, "total"), (writes_an_array, "array"), (fills_a_set, "seen.a")],
        *[(shares_and_writes, "plain"), (notices_a_smaller_size, "calls"), (rescales_its_table, "calls")],
        (watches_its_log, r"items\.\d"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(step, name):
    model = Holder(step)
    before = contents(model)
    with pytest.raises(fuser.UnsupportedError, match=f"'{name}'"):
        fuser.export(model, (randn(4, 3),), None, [{0: N}], "cpu")
    assert contents(model) == before


def test_what_one_entry_point_leaves_for_another_is_state(shipped):
    def remember(x):
        model.plain = x * 2

    def switch(x):
        model.calls = 1

    model, x = Holder(lambda m, x: x * m.plain + m.calls), randn(3)
    program = shipped({"remember": (remember, (x,)), "forward": (model, (x,))})
    program.remember(x)
    assert_close(program(x), x * x * 2)
    with pytest.raises(fuser.UnsupportedError, match="calls'"):
        shipped({"switch": (switch, (x,)), "forward": (model, (x,))})


@pytest.mark.slow
def test_a_function_keeps_the_state_of_its_closure_and_of_the_modules_in_it(shipped):
    def make():
        total, norm = torch.zeros(3), nn.BatchNorm1d(3)

        def step(x):
            nonlocal total
            total = total + norm(x)[0] + norm.running_mean * norm.num_batches_tracked
            return total

        return step

    step = make()
    program = shipped(step, (randn(4, 3),))
    for x in randn(3, 4, 3):
        assert_close(program(x), step(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_layers_that_set_their_own_attributes_have_no_state(shipped):
    model, x = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 4)), nn.LSTM(4, 2)), randn(5, 2, 3)
    program = shipped(model, (x,))
    assert not any(each.is_state for each in program._archive.manifest.weights)
    assert_close(program(x), model(x))


def test_a_tensor_cannot_be_assigned_under_one_of_two_names():
    model = Holder(assigns_attributes)
    model.items[0] = model.plain
    with pytest.raises(fuser.UnsupportedError, match=r"'plain' and 'items\.0' are one tensor"):
        fuser.export(model, (randn(2, 3),), targets="cpu")


def test_a_model_may_take_items_from_an_argument_and_change_one_that_it_returns():
    def step(skips, features):
        features["x"] = features["x"] + skips.pop(0) * skips.pop()
        return features

    a, b, x = randn(3), randn(3), randn(3)
    program = fuser.export(step, ([a, b], {"x": x}), targets="cpu")
    assert_close(program([b, x], {"x": a}), step([b, x], {"x": a}))


def test_an_attribute_of_a_dict_is_watched_too():
    class Settings(dict):
        pass

    def step(x):
        settings.calls += 1
        return x * settings.calls

    settings = Settings()
    settings.calls = 0
    with pytest.raises(fuser.UnsupportedError, match=r"'settings\.calls'"):
        fuser.export(step, (randn(3),), targets="cpu")
    assert settings.calls == 0


def test_a_model_that_freezes_a_layer_as_it_runs_is_left_trainable():
    model = Holder(lambda m, x: x * m.eval().requires_grad_(False).weight)
    fuser.export(model, (randn(3),), targets="cpu")
    assert model.training and model.weight.requires_grad


def test_a_deep_copy_forks_an_instance():
    one = torch.ones(3)
    first = fuser.export(Holder(lambda m, x: m.total.add_(x) + 0), (one,), targets="cpu")
    unused = copy.deepcopy(first)
    with torch.inference_mode():
        first(one)
    second = copy.deepcopy(first)
    assert_close([first(one), first(one), second(one), unused(one)], [one * 2, one * 3, one * 2, one])


@pytest.mark.slow
def test_a_transformers_model_that_installs_hooks_to_collect_its_hidden_states(shipped):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    model, ids = transformers.BertModel(config).eval(), torch.randint(1, 100, (3, 8))

    def given(ids):
        return {"input_ids": ids, "token_type_ids": ids % 2, "output_hidden_states": True}

    shapes = {"input_ids": {0: Dim.DYNAMIC}, "token_type_ids": {0: Dim.DYNAMIC}, "output_hidden_states": None}
    program = shipped(model, (), given(ids), shapes)
    assert_close(program(**given(ids[:1])), dict(model(**given(ids[:1]))))
