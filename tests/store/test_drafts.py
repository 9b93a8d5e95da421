"""A file appears whole or not at all, and writers leave each other alone."""

import errno
import fcntl
import os
import shutil

import pytest

from sparsejax._store.drafts import whole_file


def write(path, contents):
    with whole_file(path) as file:
        file.write(contents)


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.mark.parametrize("name", ["file", "new/file"])
def test_a_writer_that_another_overtakes_still_finishes(tmp_path, name):
    with whole_file(tmp_path / name) as file:
        file.write(b"slow")
        assert not list(tmp_path.glob("[!.]*"))
        write(tmp_path / name, b"quick")
        assert (tmp_path / name).read_bytes() == b"quick"
    assert (tmp_path / name).read_bytes() == b"slow" and names(tmp_path) == sorted({name, name.split("/")[0]})


def test_a_writer_whose_lock_is_cleared_before_it_is_held_takes_another(tmp_path, monkeypatch):
    def overtaken(file, how):
        monkeypatch.undo()
        write(tmp_path / "file", b"quick")
        fcntl.flock(file, how)

    monkeypatch.setattr(fcntl, "flock", overtaken)
    with whole_file(tmp_path / "file") as file:
        file.write(b"slow")
        assert len(list(tmp_path.glob(".*.lock"))) == 1
    assert (tmp_path / "file").read_bytes() == b"slow" and names(tmp_path) == ["file"]


@pytest.mark.parametrize("has_locks", [True, False])
def test_only_a_files_own_leftovers_are_cleared(tmp_path, monkeypatch, has_locks):
    def no_locks(file, how):
        raise OSError(errno.ENOLCK, "no locks")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    (tmp_path / "first").mkdir()
    with whole_file(tmp_path / "first/a"), whole_file(tmp_path / "first/b"):
        killed = shutil.copytree(tmp_path / "first", tmp_path / "killed[1]")
    assert len(os.listdir(killed)) == 4
    write(killed / "a", b"")
    (draft,) = killed.glob("*.partial")
    draft.with_suffix(".mine").touch()
    write(killed / "b", b"")
    assert names(killed) == [draft.with_suffix(".mine").name, "a", "b"]


def test_an_error_names_the_file_and_leaves_nothing(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space left.*new/file") as raised,
        whole_file(tmp_path / "new/file"),
    ):
        raise OSError(errno.ENOSPC, "full")
    assert raised.value.errno == errno.ENOSPC and not names(tmp_path)
