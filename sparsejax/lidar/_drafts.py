"""Makes a file or a folder appear whole or not at all."""

import contextlib
import errno
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A hidden name beside `path`. What the block makes there is renamed to `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    family = f".{zlib.crc32(os.fsencode(path.name)):08x}"  # no longer than a name may be
    for left_by_a_kill in path.parent.glob(f"{family}-*.partial"):
        _remove(left_by_a_kill)
    draft = path.with_name(f"{family}-{uuid.uuid4().hex[:12]}.partial")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:  # which would name the draft
        cause = os.strerror(error.errno) if error.errno else error
        raise OSError(error.errno or errno.EIO, f"it could not be written ({cause})", str(path)) from None
    finally:
        _remove(draft)


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    with draft_of(path) as draft, draft.open("x+b") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the name without the contents


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
