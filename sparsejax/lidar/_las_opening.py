"""Opens a LAS file for laspy, which is shown only the records that it needs.

It fails on, or skips, those with text that is not UTF-8, and it would load all waveforms.
"""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import laspy

from sparsejax.lidar._errors import ScanError
from sparsejax.lidar._las_envelope import COMPRESSED, LASZIP, Envelope, read_envelope

_ALL_LAYERS = laspy.DecompressionSelection.all()
_EMPTY_CHUNK_TABLE = 16  # bytes, with the pointer to it


@contextlib.contextmanager
def open_las(
    path: Path, layers: laspy.DecompressionSelection = _ALL_LAYERS
) -> Iterator[tuple[laspy.LasReader, Envelope]]:
    """The reader sees extra dimensions as nameless bytes. Any failure in the block is taken for damage to the file."""
    try:
        with _Overlaid(path) as file:
            envelope = read_envelope(file)
            _check_counts(path, envelope)
            file.start = _plain_start(envelope)
            file.seek(0)
            reader = laspy.LasReader(file, closefd=False, read_evlrs=False, decompression_selection=layers)
            yield reader, envelope
    except (ScanError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # laspy's decoders have no common exception, and a panic of lazrs is no Exception
        raise ScanError(path, f"cut off, or not a LAS file ({error})") from None


class _Overlaid(io.BufferedReader):
    """A file in which `read` finds `start` in place of the first bytes."""

    start = b""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))

    def read(self, size: Any = -1) -> bytes:
        place, contents = self.tell(), super().read(size)
        cover = self.start[place : place + len(contents)]
        return cover + contents[len(cover) :]


def _check_counts(path: Path, envelope: Envelope) -> None:
    """A wrong count would drop points from a scan and from its copy, and a LAZ file gives no other sign of it."""
    legacy, wide = int(envelope.header["legacy_counts"][0]), int(envelope.header["counts"][0])
    if legacy and wide and legacy != wide:
        raise ScanError(path, f"its header has two point counts that differ: {legacy} (legacy) and {wide} (64-bit)")
    count, size = wide or legacy, envelope.after_points - int(envelope.header["points_at"])
    compressed = envelope.header["point_format"] & COMPRESSED
    room = (size - _EMPTY_CHUNK_TABLE if compressed else size) // int(envelope.header["point_size"])
    if not compressed and room < count:  # laspy would read it as a shorter file
        raise EOFError(f"its header promises {count} points, and it holds {room}")
    if not count and room > 0:
        raise ScanError(path, f"its header counts 0 points, but {size} bytes of points follow; was it left unfinished?")


def _plain_start(envelope: Envelope) -> bytes:
    """As long as the true one, so that the points lie where they did."""
    needed = [record for record in envelope.records if record.kind == LASZIP]
    plain = dataclasses.replace(envelope, standard_header=envelope.standard_header.copy(), records=needed)
    plain.padding += bytes(int(envelope.header["points_at"]) - len(plain.before_points()))
    plain.header["date"] = 0
    plain.header["counts"][0] = envelope.header["counts"][0] or envelope.header["legacy_counts"][0]
    return plain.before_points()
