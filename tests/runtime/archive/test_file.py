"""What a file holds, and saving it safely."""

import os
import resource
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import fuser
from fuser.runtime.archive import files

IDS = torch.tensor([4, 0, 49, 7, 7])


def test_it_is_a_zip_whose_weights_the_safetensors_library_reads_with_tied_ones_once(saved, tied):
    with zipfile.ZipFile(saved) as container:
        assert container.testzip() is None
        assert {Path(name).suffix for name in container.namelist()} == {".json", ".c", ".so", ".safetensors"}
        stored = safetensors.torch.load(container.read("weights.safetensors"))
    assert sorted(stored) == ["embed.weight", "head.bias", "norm.bias", "norm.weight", "offset"]
    assert torch.equal(stored["embed.weight"], tied.head.weight)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_are_the_files_own_pages(saved):
    program = fuser.load(saved)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(saved))]
    spans = [range(*(int(each, 16) for each in line.split()[0].split("-"))) for line in lines]
    (executor,) = program._dispatcher.placed().bound()["forward"].executors
    addresses = [each.data_ptr() for each in executor.program.constants.values()]
    assert len(set(addresses)) == 5
    assert all(address % 64 == 0 and any(address in span for span in spans) for address in addresses)


def test_the_same_input_gives_the_same_bytes_whatever_the_cache_and_the_workers(
    saved, export_tied, tmp_path, monkeypatch
):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "another cache"))
    export_tied(workers=3, products="library").save(tmp_path / "again")
    fuser.load(saved).save(tmp_path / "loaded")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "loaded").read_bytes() == saved.read_bytes()


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_earlier_file_and_nothing_else(saved, tmp_path, monkeypatch, error):
    def fail(descriptor):
        raise error

    program = fuser.load(saved)
    (path := tmp_path / "model.fuser").write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(fuser.UsageError if isinstance(error, OSError) else KeyboardInterrupt):
        program.save(path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"earlier"}


def test_a_loaded_program_outlives_a_save_over_its_file(saved, tied, tmp_path):
    fuser.load(saved).save(path := tmp_path / "model.fuser")
    program = fuser.load(path)
    program.save(path, weights=False)
    assert_close(program(IDS), tied(IDS))


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_save_keeps_the_permissions_of_the_file_that_it_replaces(saved, tmp_path, mode):
    (path := tmp_path / "model.fuser").write_bytes(b"earlier")
    path.chmod(mode)
    fuser.load(saved).save(path)
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (mode, saved.read_bytes())


def test_running_out_of_room_anywhere_in_a_save_is_a_plain_error(saved, tmp_path):
    program, limits, size = fuser.load(saved), resource.getrlimit(resource.RLIMIT_FSIZE), saved.stat().st_size
    for room in [*range(0, size, size // 40), size - 1]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(fuser.UsageError, match=r"model\.fuser: cannot write it: File too large$"):
                program.save(tmp_path / "model.fuser")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("written", [b"", b"half"])
def test_the_next_save_removes_what_a_killed_one_left_but_not_a_live_ones_draft(saved, tmp_path, written):
    if not (child := os.fork()):
        with files.replacing(tmp_path / "killed") as file:
            os.write(file.fileno(), written)
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    (litter,) = tmp_path.iterdir()
    if not written:
        os.utime(litter, (0, 0))
    with files.replacing(tmp_path / "live") as file:
        os.write(file.fileno(), b"whole")
        fuser.load(saved).save(tmp_path / "model.fuser")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["live", "model.fuser"]
