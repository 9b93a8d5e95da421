"""The command's earlier archives: a model of version 2 or 3, and a checkpoint of version 1 or 2.

The first of each has no checksum. Their arrays are those of today's network, with the design's `inputs` as below.
"""

import os
import zipfile
from pathlib import Path
from typing import Any

from sparsejax._store.archives import Arrays, Damaged, Format, unpack, version_of

Settings = dict[str, Any]
Contents = tuple[Settings, Arrays]

EARLIER_DESIGN: Settings = {"inputs": ["floors"], "densities": []}
_COUNT_FROM_END = -12  # where a zip file with no comment has the number of its entries, in two bytes


def read_model(path: Path) -> Contents | None:
    if contents := _read(path, Format("sparsejax.segmenter", 3)):
        contents[0]["design"] |= EARLIER_DESIGN
    return contents


def read_checkpoint(path: Path) -> Contents | None:
    if contents := _read(path, Format("sparsejax.segmenter.checkpoint", 2)):
        contents[0]["recipe"]["the classes or --voxel-size"] |= EARLIER_DESIGN
    return contents


def _read(path: Path, checksummed: Format[Settings]) -> Contents | None:
    """Of that format or the one before it. `None` for any other file."""
    with path.open("rb") as file:
        if (version := version_of(file)) == checksummed.version:
            return checksummed.read(path)
        if version != checksummed.version - 1:
            return None
        file.seek(_COUNT_FROM_END, os.SEEK_END)
        # Each entry has a CRC, but their list has none, and damage can cut it short.
        if int.from_bytes(file.read(2), "little") != len(zipfile.ZipFile(file).namelist()):
            raise Damaged("some of its arrays are missing")
        return unpack(file)
