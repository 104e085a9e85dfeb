"""Calls with NumPy arrays and DLPack, by each of the two executors."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import fuser
from fuser.runtime.archive import container
from fuser.runtime.archive.manifest import Slot
from fuser.runtime.loading import array_calls, arrays, dlpack, library, tensor_calls
from fuser.runtime.program.values import DType

TABLE = np.arange(24, dtype=np.float32).reshape(6, 4)
IDS, SCALE = np.array([5, 0, 2]), np.array([1, 2, 0.5], np.float32)


@pytest.fixture(params=["C", "Python"])
def program(request, service, monkeypatch):
    monkeypatch.setenv("FUSER_CHECK_VALUES", "off" if request.param == "C" else "nan")
    loaded = fuser.load(service)
    assert loaded._dispatcher.is_in_c() == (request.param == "C")
    return loaded


class Foreign:
    """Another library's array, which has only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def older(array):
    foreign = Foreign(array)
    foreign.__dlpack__ = lambda: array.__dlpack__()
    return foreign


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1)


def read_only(array):
    return np.broadcast_to(array, array.shape)


FORMS = {
    "plain": np.copy,
    "strided": lambda array: np.repeat(array, 3)[::3],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "misaligned": misaligned,
    "read-only": read_only,
    "DLPack": Foreign,
    "older DLPack": older,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_arrays_of_any_layout_give_arrays_in_the_models_structure(program, form):
    result = program.lookup({"ids": form(IDS), "scale": form(SCALE)}, twice=True)
    assert (type(result["rows"]), result["more"]) == (np.ndarray, (3, None))
    assert_array_equal(result["rows"], TABLE[IDS] * SCALE[:, None] * 2, strict=True)
    assert result["rows"].flags.writeable


def test_one_tensor_among_the_arguments_gives_tensors(program):
    rows = program.lookup({"ids": IDS, "scale": torch.from_numpy(SCALE)}, twice=True)["rows"]
    assert torch.equal(rows, torch.from_numpy(TABLE[IDS] * SCALE[:, None] * 2))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (IDS.astype(np.int32), fuser.UsageError, "'batch.ids' has dtype torch.int32; expected torch.int64"),
        (IDS[None], fuser.UsageError, r"'batch.ids' has shape \[1, 3\]; expected 1 dimensions"),
        (np.zeros(33, np.int64), fuser.UsageError, "size 0 of argument 'batch.ids' is 33"),
        (np.array([1, 6, 1]), IndexError, "index"),
    ],
)
def test_a_wrong_argument_is_named_and_the_next_call_works(program, kind, ids, error, message):
    with pytest.raises(error, match=message):
        program.lookup({"ids": kind(ids), "scale": kind(np.ones(ids.size, np.float32))}, twice=True)
    assert program.lookup({"ids": kind(IDS), "scale": kind(SCALE)}, twice=True)["rows"][0, 0] == 40


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1.0] * 4, "is a list; expected a tensor or an array"),
        (np.array(["a"] * 4), "has dtype <U1; expected torch.float32"),
        (np.array([None] * 4), "has dtype object; expected torch.float32"),
        (torch.ones(4).to_sparse(), "has layout torch.sparse_coo"),
        (torch.ones(4, device="meta"), "is on meta"),
    ],
)
def test_what_is_no_dense_array_of_numbers_is_refused(program, value, message):
    with pytest.raises(fuser.UsageError, match=f"argument 'x' {message}"):
        program.add(value)


@pytest.mark.parametrize("form", [np.asarray, Foreign, older])
def test_an_argument_is_written_and_a_view_of_one_is_a_view(program, form):
    memory, y = np.ones(8, np.float32), np.zeros((2, 3), np.float32)
    view = program.double(form(memory[::2]), form(y))
    y += np.arange(3)
    assert (memory.tolist(), view.tolist()) == ([2, 1] * 4, [[1, 1], [2, 2]])


def test_an_argument_that_cannot_be_written_is_refused(program):
    x, y = np.ones(4, np.float32), np.ones((2, 3), np.float32)
    for given, message in [(read_only(x), "read-only"), (x[::-1], "reversed"), (y.ravel()[:4], "cannot share memory")]:
        with pytest.raises(fuser.UsageError, match=f"'x' is written.*{message}"):
            program.double(given, y)
    assert x.tolist() + y.ravel().tolist() == [1] * 10


def test_a_numpy_scalar_cannot_be_written(program):
    with pytest.raises(fuser.UsageError, match="'x' is written, but it is a NumPy scalar"):
        program.double(np.float32(1), np.ones((2, 3), np.float32))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("form", [np.asarray, np.flip, read_only])
def test_an_overlap_is_refused_even_if_the_other_argument_is_copied(program, kind, form):
    x = np.ones(6, np.float32)
    with pytest.raises(fuser.UsageError, match="'x' is written, so it cannot share memory with 'y'"):
        program.double_if_long(kind(x), form(x))
    assert x.tolist() == [1] * 6


def test_the_library_knows_what_each_case_writes(service):
    program, x = fuser.load(service), np.ones(6, np.float32)
    model = program._dispatcher.native()

    def run(size):
        operands = [array_calls.described(None, x[:size])] * 2
        return model.entries["double_if_long"].run(program._state(), operands, dlpack.adopted, 0, 0)[1][0]

    assert run(3).tolist() == [2] * 3
    with pytest.raises(fuser.UsageError, match="'x' is written, so it cannot share memory with 'y'"):
        run(6)


def test_a_stride_that_leads_to_no_element_may_be_anything():
    for array in (TABLE[:1].copy()[::-1], np.ones(1)[::-1], np.zeros(1, "f4,u1")["f0"], TABLE[::-1][:0]):
        assert arrays.is_plain(array)
        tensor = tensor_calls.tensor_of(array)
        assert_array_equal(tensor.numpy(), array, strict=True)
        assert np.shares_memory(tensor.numpy(), array) == bool(array.size)


def test_results_can_be_written_where_numpy_makes_them_read_only(service, monkeypatch):
    """It does before version 2.2.5."""
    from_dlpack = np.from_dlpack
    monkeypatch.setattr(np, "from_dlpack", lambda offer: read_only(from_dlpack(offer)))
    total = fuser.load(service).add(np.arange(4, dtype=np.float32))
    total *= 2
    assert total.tolist() == [2, 4, 6, 8]


def test_a_type_that_numpy_lacks_and_a_number(program):
    x = torch.tensor([1.5, -2, 0, 3]).bfloat16()
    for given in (tensor_calls.array_of(x), Foreign(x)):
        negated, count = program.negate(given, np.int32(4))
        assert (negated.dtype, type(count), count) == (arrays.numpy_dtype(DType("bfloat16")), int, 5)
        assert torch.equal(tensor_calls.tensor_of(negated), -x)
    with pytest.raises(fuser.UsageError, match="'n' is this float; expected an int"):
        program.negate(x, 4.0)


def test_each_instance_has_its_own_state(program):
    x = np.arange(4, dtype=np.float32)
    program.add(x)
    fork, fresh = copy.deepcopy(program), program.instance()
    assert [each.add(x)[1] for each in (program, program, fork, fresh)] == [3, 4, 3, 2]


def test_a_shallow_copy_shares_the_state_and_a_deep_copy_of_that_keeps_it(program):
    same, x = copy.copy(program), np.ones(4, np.float32)
    program.add(x)
    fork = copy.deepcopy(copy.deepcopy(same))
    assert [each.add(x)[0] for each in (same, program, fork)] == [3, 4, 3]


def test_pickling_says_what_to_do_instead(program):
    for each in (program, program.module()):
        with pytest.raises(fuser.UsageError, match=r"s.fuser: a program cannot be pickled.*call fuser.load there"):
            pickle.dumps(each)


def test_a_profile_sees_the_kernels_and_the_same_state(program):
    x = np.ones(4, np.float32)
    program.add(x)
    with fuser.profile() as trace:
        assert program.add(x).tolist() == [3] * 4
    assert "fn_add" in str(trace)
    assert program.add(x).tolist() == [4] * 4


def test_both_executors_draw_the_same_numbers_from_a_seed(service):
    program, x = fuser.load(service), torch.ones(4)
    torch.manual_seed(0)
    first, second = program.noise(x), program.noise(x)
    torch.manual_seed(0)
    with fuser.profile():
        assert torch.equal(program.noise(x), first) and not torch.equal(first, second)


def test_threads_share_a_program(program):
    def is_right(size):
        ids = np.arange(2 + size % 30) % 6
        result = program.lookup({"ids": ids, "scale": np.full(len(ids), size, np.float32)}, twice=True)
        return np.array_equal(result["rows"], TABLE[ids] * size * 2)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, range(400)))


def test_a_result_outlives_its_program_which_needs_no_collector_to_be_freed(service):
    gc.disable()
    try:
        program = fuser.load(service)
        result, model = program.add(np.ones(4, np.float32)), weakref.ref(program._dispatcher.native())
        del program
        assert (model(), result.tolist()) == (None, [2] * 4)
    finally:
        gc.enable()


def test_a_library_is_opened_from_a_file_where_memory_cannot_hold_one(service, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    monkeypatch.setattr(library, "_opened", library._opened.__wrapped__)
    assert fuser.load(service).add(np.ones(4, np.float32)).tolist() == [2] * 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: replace(entry, result=Slot(9)),
        lambda entry: replace(entry, parameters={"x": Slot(1)}),
        lambda entry: replace(entry, operands=()),
    ],
)
def test_a_manifest_that_is_not_the_librarys_is_refused(service, damage, tmp_path):
    archive = container.read(service)
    entries = {**archive.manifest.entries, "add": damage(archive.manifest.entries["add"])}
    container.write(replace(archive, manifest=replace(archive.manifest, entries=entries)), tmp_path / "damaged.fuser")
    with pytest.raises(fuser.UsageError, match="its library is not that of its manifest"):
        fuser.load(tmp_path / "damaged.fuser")
