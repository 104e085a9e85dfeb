import shutil

from fuser.frontend.dynamo.cache.source_digest import source_digest, source_files


def test_it_covers_each_source_file_once(checkout):
    folders = (checkout / name for name in ("fuser", "runtime", "symbolic"))
    expected = {path.resolve() for folder in folders for pattern in ("*.py", "*.h") for path in folder.rglob(pattern)}
    assert sorted(path.resolve() for path in source_files()) == sorted(expected)


def test_an_installed_copy_has_the_checkouts_digest_until_a_file_changes(checkout, tmp_path):
    copy = shutil.copytree(checkout / "fuser", tmp_path / "fuser", ignore=shutil.ignore_patterns("__pycache__"))
    folders = copy, copy / "runtime", copy / "symbolic"
    digests = [source_digest(folders)]
    assert digests == [source_digest()]
    for changed in (copy / "runtime" / "errors.py", copy / "symbolic" / "sizes.py", next(copy.rglob("*.h"))):
        changed.write_text(changed.read_text() + "\n")
        digests.append(source_digest(folders))
    assert len(set(digests)) == 4
