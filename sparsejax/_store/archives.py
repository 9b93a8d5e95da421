"""Arrays and their settings in one file, which a single rename replaces.

The file is an `.npz` with no pickle in it. Its entry `settings` is JSON, and its zip comment is the SHA-256 of every
byte before that comment.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar, cast

import jax.numpy as jnp
import numpy as np

from sparsejax._store.drafts import whole_file

Arrays = dict[str, np.ndarray]
Settings = TypeVar("Settings", bound=Mapping[str, object])

_SETTINGS = "settings"
_HEADER = ("format", "version", "dtypes")  # the archive's own part of the settings
_CHECKSUM_BYTES = 64  # in hexadecimal
_CHUNK_BYTES = 1 << 20


class Damaged(ValueError):
    """A file is not as it was written. The message is the cause alone, for the caller to word."""


class LaterVersion(ValueError):
    """A file is from a later release. The message is the cause alone, too."""


@dataclasses.dataclass(frozen=True)
class Format(Generic[Settings]):
    """A kind of archive, at the version that this release writes."""

    name: str
    version: int

    def write(self, path: Path, settings: Settings, arrays: Mapping[str, np.ndarray]) -> None:
        """What is at `path` is replaced only once the new file has been read back."""
        # An `.npy` cannot name a dtype that is not NumPy's own, such as bfloat16, so it gets the bits.
        dtypes = {name: array.dtype.name for name, array in arrays.items() if array.dtype.type.__module__ != "numpy"}
        header = {"format": self.name, "version": self.version, "dtypes": dtypes}
        entries = {_SETTINGS: np.array(json.dumps({**header, **settings}))}
        entries |= {name: each.view(f"u{each.itemsize}") if name in dtypes else each for name, each in arrays.items()}
        with whole_file(path) as file:
            _pack(file, entries)
            if not _reads_back(file, entries):
                raise OSError("it reads back with other contents")

    def read(self, path: Path) -> tuple[Settings, Arrays]:
        """Raises `Damaged` or `LaterVersion`. A save at the same time does not touch the file once it is open."""
        with path.open("rb") as file:
            self._refuse_later(file)
            if not _is_intact(file):
                raise Damaged("its checksum does not match")
            settings, arrays = unpack(file)
        name, version, dtypes = (settings.pop(key, None) for key in _HEADER)
        if (name, version) != (self.name, self.version):
            raise Damaged(f"its format is {name} {version}, and not {self.name} {self.version}")
        views = {name: arrays[name].view(jnp.dtype(dtype)) for name, dtype in cast(dict[str, str], dtypes).items()}
        return cast(Settings, settings), arrays | views

    def check_replaceable(self, path: Path) -> None:
        """Raises `LaterVersion`. A damaged file is no loss, and must not stop a sound one from being saved."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
            self._refuse_later(file)

    def _refuse_later(self, file: BinaryIO) -> None:
        if (version := version_of(file)) is not None and version > self.version:
            raise LaterVersion(
                f"it has format version {version}, but this sparsejax reads up to version {self.version}; "
                "upgrade sparsejax"
            )


def version_of(file: BinaryIO) -> int | None:
    """From the settings alone, since another version may have another checksum. `None` if they cannot be read."""
    with contextlib.suppress(Damaged), as_damage(), zipfile.ZipFile(file) as archive:
        return int(json.loads(str(_entry(archive, f"{_SETTINGS}.npy")))["version"])
    return None


def unpack(file: BinaryIO) -> tuple[dict[str, object], Arrays]:
    """The entries as they are stored, with no check but the CRC that zip has for each."""
    with as_damage():
        arrays = dict(_entries(file))
        return json.loads(str(arrays.pop(_SETTINGS))), arrays


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    """For code that reads stored bytes: zipfile, NumPy, json and TensorStore have no common exception."""
    try:
        yield
    except (Damaged, LaterVersion, MemoryError, PermissionError, ImportError):  # worded, or not the file's fault
        raise
    except Exception as error:
        raise Damaged(f"{error} is missing" if isinstance(error, KeyError) else str(error)[:300]) from error


def _pack(file: BinaryIO, entries: Arrays) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = bytes(_CHECKSUM_BYTES)
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
    checksum = _checksum(file)
    file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
    file.write(checksum)
    file.flush()


def _reads_back(file: BinaryIO, entries: Arrays) -> bool:
    """One array at a time, so that a large model is not in memory twice."""
    with contextlib.suppress(Damaged), as_damage():
        pairs = zip(_entries(file), entries.items(), strict=True)
        return all(_exactly(*found) == _exactly(*given) for found, given in pairs) and _is_intact(file)
    return False


def _exactly(name: str, array: np.ndarray) -> tuple[object, ...]:
    return name, array.dtype, array.shape, array.tobytes()


def _entries(file: BinaryIO) -> Iterator[tuple[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            yield name.removesuffix(".npy"), _entry(archive, name)


def _entry(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # `np.load` stops where the array's header says, and so may never reach the CRC that would show that to be wrong.
    return np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=False)


def _is_intact(file: BinaryIO) -> bool:
    return _checksum(file) == file.read()


def _checksum(file: BinaryIO) -> bytes:
    """Of all but the stored one, at whose start it leaves the file."""
    digest, size = hashlib.sha256(), file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
    file.seek(0)
    for start in range(0, size, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, size - start)))
    return digest.hexdigest().encode()
