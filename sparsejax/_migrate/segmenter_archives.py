"""The command's archives from before they had a checksum: a model of version 2, and a checkpoint of version 1.

Their settings and arrays are those of the next version.
"""

import os
import zipfile
from pathlib import Path

from sparsejax._store.archives import Arrays, Damaged, unpack, version_of

Contents = tuple[dict[str, object], Arrays]
_COUNT_FROM_END = -12  # where a zip file with no comment has the number of its entries, in two bytes


def read_model(path: Path) -> Contents | None:
    return _read(path, version=2)


def read_checkpoint(path: Path) -> Contents | None:
    return _read(path, version=1)


def _read(path: Path, version: int) -> Contents | None:
    """`None` for any other file."""
    with path.open("rb") as file:
        if version_of(file) != version:
            return None
        file.seek(_COUNT_FROM_END, os.SEEK_END)
        # Each entry has a CRC, but their list has none, and damage can cut it short.
        if int.from_bytes(file.read(2), "little") != len(zipfile.ZipFile(file).namelist()):
            raise Damaged("some of its arrays are missing")
        return unpack(file)
