"""Whatever is wrong with a file, the error is one line that names it and the cause."""

import contextlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fuser
from fuser.runtime.archive import container

IDS = torch.tensor([4, 0, 49])
MANIFEST, PROGRAM = "manifest.json", "programs/cpu/forward.json"
quick = settings(derandomize=True, deadline=None, database=None, max_examples=120)


def refusal(path, **how):
    with pytest.raises((fuser.UsageError, fuser.UnsupportedError)) as error:
        fuser.load(path, **how)
    assert str(error.value).startswith(f"{path}: ")
    assert "\n" not in str(error.value)
    return str(error.value)


def replaced(repack, old, new, member=MANIFEST):
    assert old.encode() in repack.members[member]
    return {member: repack.members[member].replace(old.encode(), new.encode())}


def test_files_that_are_missing_empty_cut_or_foreign(saved, tmp_path):
    path, whole = tmp_path / "model.fuser", saved.read_bytes()
    assert "no such file" in refusal(path)
    assert "not a file" in refusal(tmp_path)
    for content, cause in [
        (b"", "empty"),
        (whole[:-1], "cut short"),
        (whole[:99], "cut short"),
        (b"GIF", "not a fuser"),
    ]:
        path.write_bytes(content)
        assert cause in refusal(path)
    torch.save(torch.ones(3), path)
    assert "not a fuser file" in refusal(path)


def test_another_tool_may_pack_it_again(repack, tied):
    torch.testing.assert_close(fuser.load(repack({}, with_checksums=False))(IDS), tied(IDS))


def test_each_member_is_checked(repack):
    for name, content in repack.members.items():
        assert "it is not a fuser file" in (cause := refusal(repack({name: None}, False))) or name in cause
        if name != "checksums.json":
            altered = content[:-1] + (b"} " if name == MANIFEST else bytes([content[-1] ^ 1]))
            assert f"{name} does not match its checksum" in refusal(repack({name: altered}, False))


def test_a_newer_format(repack):
    manifest = json.dumps({"format": "fuser", "version": 99, "all else": "differs"}).encode()
    assert "version 99, newer than" in refusal(repack({MANIFEST: manifest, "checksums.json": None}, False))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"$":"Launch"', '"$":"Teleport"'),
        ('"$":"Launch"', '"$":"Launch","warp":9'),
        ('"$":"device"', '"$":"planet"'),
        ('["size",', '["girth",'),
    ],
)
def test_an_instruction_or_a_field_of_a_later_fuser(repack, old, new):
    assert "upgrade fuser" in refusal(repack(replaced(repack, old, new, PROGRAM)))


def test_an_op_whose_schema_differs_or_that_is_missing(repack):
    assert "the op aten.addmm.out was" in refusal(repack(replaced(repack, "Scalar beta=1", "Scalar beta=2")))
    assert "torch.ops.mine.addmm.out; import" in refusal(repack(replaced(repack, '"aten.addmm', '"mine.addmm')))


def test_no_target_runs_here(repack, saved):
    here = json.loads(repack.members[MANIFEST])["targets"]["cpu"]["platform"]
    cause = refusal(repack(replaced(repack, here, "Haiku riscv64")))
    assert f"none of its targets runs on this machine ({here}" in cause
    assert cause.endswith("it has cpu (Haiku riscv64)")
    assert "no target sm_90; it has cpu" in refusal(saved, target="9.0")


def test_a_members_name_leads_nowhere(repack, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "deep" / "cache"))
    assert "not in its manifest" in refusal(repack({"../../escaped.so": b"x"}))
    assert "stands for nothing" in refusal(repack(replaced(repack, '"baseline"', '"../../../escaped"')))
    assert not list(tmp_path.iterdir())


def test_a_manifest_past_the_limit_is_not_unpacked(repack, monkeypatch):
    path = repack({MANIFEST: b" " * (container.MOST_MANIFEST_BYTES + 1)}, False)
    monkeypatch.delattr("zipfile.ZipFile.read")
    assert "the limit is 16,777,216" in refusal(path)


@quick
@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_a_changed_byte_is_refused_or_changes_nothing(saved, place, bits, in_directory):
    content, path = bytearray(saved.read_bytes()), saved.with_name("flipped.fuser")
    content[-1 - int(place * (1200 if in_directory else len(content)))] ^= bits
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        program = fuser.load(path)
    except fuser.FuserError:
        refusal(path)
    else:
        assert torch.equal(program(IDS)["logits"], fuser.load(saved)(IDS)["logits"])


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


VALUES = st.sampled_from([..., None, True, -1, 0, 3, 2**70, 0.5, "", "x", "a\nb", [], [[]], [1, 1], {}, {"$": "Slot"}])


@pytest.mark.parametrize("member", [MANIFEST, PROGRAM])
@quick
@given(data=st.data())
def test_damaged_json_with_a_right_checksum_is_refused_clearly_or_loads(repack, member, data):
    """The manifest holds nothing that addresses memory, so what loads from one is also run."""
    tree = json.loads(repack.members[member])
    every = list(places(tree))
    (parent, key), (other, its_key) = (every[data.draw(st.integers(0, len(every) - 1))] for _ in range(2))
    value = data.draw(VALUES | st.just(json.loads(json.dumps(other[its_key]))))
    if value is ...:
        del parent[key]
    else:
        parent[key] = value
    path = repack({member: json.dumps(tree).encode()})
    try:
        program = fuser.load(path)
    except fuser.FuserError:
        refusal(path)
    else:
        if member == MANIFEST:
            with contextlib.suppress(fuser.UsageError):
                program(IDS)
