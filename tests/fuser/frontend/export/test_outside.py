"""A value from outside PyTorch is never fixed in silence."""

import csv
import io
import itertools
import random
import time
from random import random as draw

import numpy
import pytest
import torch
from torch.testing import assert_close

import fuser


class Holding(torch.nn.Module):
    def __init__(self, source, step):
        super().__init__()
        self.source, self.step = source, step

    def forward(self, x):
        return self.step(self.source, x)


def started(generator):
    next(generator)
    return generator


def times_the_next(source, x):
    return x * float(next(source))


REFUSED = {
    "random": (None, lambda _, x: x * random.random(), "Python's `random`"),
    "a rare branch": (None, lambda _, x: x * 2 if random.random() < 1e-9 else x, "Python's `random`"),
    "an imported function": (None, lambda _, x: x * 2 if draw() < 1e-9 else x, "Python's `random`"),
    "numpy": (None, lambda _, x: x + torch.from_numpy(numpy.random.rand(3)), "`numpy.random`"),
    "a Random": (random.Random(0), lambda source, x: x * source.choice([1] * 99 + [2]), "'source'"),
    "a Generator": (numpy.random.default_rng(0), lambda source, x: x * source.random(), "'source'"),
    "a bound draw": (numpy.random.RandomState(0).rand, lambda source, x: x * source(), "'source'"),
    "a new generator": (None, lambda _, x: x * numpy.random.default_rng().random(), "unseeded"),
    "the clock": (None, lambda _, x: x * int(time.time()), "the time"),
    "a seed": (None, lambda _, x: x + (torch.manual_seed(5), torch.rand(3))[1], "manual_seed"),
    "count": (itertools.count(), times_the_next, "an item from 'source'"),
    "cycle": (itertools.cycle([1, 2]), times_the_next, "an item from 'source'"),
    "a list's iterator": (iter([1, 1, 2]), times_the_next, "an item from 'source'"),
    "map": (map(abs, [1, 1, 2]), times_the_next, "an item from 'source'"),
    "a generator": (started(n for n in [1, 1, 2]), times_the_next, "an item from 'source'"),
    "csv": (csv.reader(["1", "2"]), lambda source, x: x * float(next(source)[0]), "an item from 'source'"),
    "a file": (io.StringIO("1\n2\n"), times_the_next, "an item from 'source'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name(name):
    source, step, message = REFUSED[name]
    before = random.getstate()
    with pytest.raises(fuser.UnsupportedError, match=message):
        fuser.export(Holding(source, step), (torch.ones(3),), targets="cpu")
    assert random.getstate() == before


def drops_layers_only_in_training(_, x, training=False):
    skips = [numpy.random.uniform(0, 1), random.random()]
    return x if training and min(skips) < 0.1 else x * 2


def seeds_its_generators(_, x):
    random.seed(1)
    return x * random.random() * numpy.random.default_rng(2).random()


def times_itself(log, x):
    start = time.perf_counter()
    log["seconds"] = time.perf_counter() - start
    return x * 2


@pytest.mark.parametrize("step", [drops_layers_only_in_training, seeds_its_generators, times_itself])
def test_one_that_cannot_change_a_result_is_exported(step):
    model, x = Holding({"unused": itertools.count()}, step), torch.ones(3)
    assert_close(fuser.export(model, (x,), targets="cpu")(x), model(x))


def test_a_log_file_that_could_be_read_is_not_an_input(tmp_path):
    def logs(file, x):
        file.write("called\n")
        return x * 2

    x = torch.ones(3)
    with open(tmp_path / "log", "w+") as on_disk:
        for file in (io.StringIO(), on_disk):
            assert_close(fuser.export(Holding(file, logs), (x,), targets="cpu")(x), x * 2)


@pytest.mark.parametrize("step", [times_the_next, lambda file, x: x * float(file.readline())], ids=["next", "readline"])
def test_a_text_file_that_will_not_tell_its_position_is_refused_only_if_it_is_read(tmp_path, step):
    (tmp_path / "numbers").write_text("1\n" * 9)
    x = torch.ones(3)
    with open(tmp_path / "numbers") as file:
        with pytest.raises(fuser.UnsupportedError, match="an item from 'source'"):
            fuser.export(model := Holding(started(file), step), (x,), targets="cpu")
        assert model.source is file
        with pytest.raises(fuser.UnsupportedError, match="an item from 'source'"):
            fuser.export(Holding(map(float, file), times_the_next), (x,), targets="cpu")
        assert_close(fuser.export(Holding(file, lambda _, x: x * 2), (x,), targets="cpu")(x), x * 2)


LIBRARY = """
import time, numpy, torch
from time import perf_counter

def stamps(_, x):
    return x * int(time.time())

def adds_noise(_, x):
    return x + numpy.random.default_rng().random()

def times_itself(_, x):
    time.monotonic()
    return x * 2

class Stamping(torch.nn.Module):
    def forward(self, _, x):
        return x * perf_counter()
"""


def test_the_clock_is_noticed_in_an_installed_package():
    library, x = {"__name__": "library"}, torch.ones(3)
    exec(compile(LIBRARY, "site-packages/library.py", "exec"), library)
    for step in library["stamps"], library["adds_noise"], library["Stamping"]():
        with pytest.raises(fuser.UnsupportedError, match="the time, or an unseeded"):
            fuser.export(Holding(None, step), (x,), targets="cpu")
    assert_close(fuser.export(Holding(None, library["times_itself"]), (x,), targets="cpu")(x), x * 2)
