"""Makes a file appear whole or not at all, whatever else writes it at the same time.

A draft is a hidden folder beside what it will become. Its writer holds a lock on a file beside that, which the system
releases at a kill. So a draft whose lock is free is a leftover, and any other is in use.
"""

import contextlib
import errno
import os
import re
import shutil
import sys
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_MOST_TRIES = 20
_DRAFT_OR_LOCK = re.compile(r"\.[0-9a-f]{8}-[0-9a-f]{12}\.(partial|lock)")


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """What the block writes is at `path` if the block ends well. A folder that is missing appears together with it."""
    try:
        folder = Path(os.path.realpath(path.parent))
        folder.parent.mkdir(parents=True, exist_ok=True)
        target = folder / path.name
        _clear_leftovers(folder)
        _clear_leftovers(target)
        with _new_draft(target if folder.exists() else folder) as draft:
            with (draft / path.name).open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name without the contents
            _publish(draft, target)
    except OSError as error:  # which would name the draft
        cause = os.strerror(error.errno) if error.errno else error
        raise OSError(error.errno or errno.EIO, f"it could not be written ({cause})", str(path)) from None


def is_draft(name: str) -> bool:
    return bool(_DRAFT_OR_LOCK.fullmatch(name))


def _publish(draft: Path, target: Path) -> None:
    folder = target.parent
    if not folder.exists():
        _sync(draft)
        try:
            draft.rename(folder)
            return _sync(folder.parent)
        except OSError:
            if not folder.exists():  # otherwise another writer has just made it
                raise
    (draft / target.name).replace(target)
    _sync(folder)


def _sync(folder: Path) -> None:
    """Makes a rename outlast a power cut, on the file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _family(path: Path) -> str:
    """How the names of its drafts start. Its own name may be as long as a name can be."""
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-"


@contextlib.contextmanager
def _new_draft(path: Path) -> Iterator[Path]:
    for _ in range(_MOST_TRIES):
        draft = path.parent / f"{_family(path)}{uuid.uuid4().hex[:12]}.partial"
        with _claim(draft) as ours:  # another writer may take it for a leftover just before it is locked
            if ours:
                draft.mkdir()
                yield draft
                return
    raise OSError("no draft beside it can be locked")


def _clear_leftovers(path: Path) -> None:
    for found in path.parent.glob(f"{_family(path)}*"):
        if is_draft(found.name):
            with contextlib.suppress(OSError), _claim(found.with_suffix(".partial")):  # it may be another user's
                pass


@contextlib.contextmanager
def _claim(draft: Path) -> Iterator[bool]:
    """Whether no other writer has the draft. If so, it is removed when the block ends."""
    with _locked(draft.with_suffix(".lock")) as ours:
        try:
            yield ours
        finally:
            if ours and draft.is_dir():
                shutil.rmtree(draft, ignore_errors=True)
            elif ours:
                draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Whether the lock was free. Its file is there only while it is held, or after a kill."""
    if sys.platform == "win32":  # where an open file cannot be deleted anyway
        yield True
        return
    import fcntl

    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            ours = False
        except OSError:  # this file system has no locks, so the earlier of two writers may fail
            ours = True
        try:
            yield ours
        finally:
            if ours:
                path.unlink(missing_ok=True)
