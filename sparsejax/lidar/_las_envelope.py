"""All that a LAS file holds around its points, as bytes.

laspy parses these and writes them anew, which changes texts, dates and extra dimensions. A copy must not.
"""

import dataclasses
import os
from typing import Any, BinaryIO, NamedTuple

import numpy as np

# Of the header of LAS 1.4, the fields that are needed here, with their offsets. Older headers end earlier.
_FIELDS: Any = {
    "encoding": ("<u2", 6),
    "minor_version": ("u1", 25),
    "date": ("<u4", 90),
    "size": ("<u2", 94),
    "points_at": ("<u4", 96),
    "record_count": ("<u4", 100),
    "point_format": ("u1", 104),
    "point_size": ("<u2", 105),
    "legacy_counts": ("6<u4", 107),
    "waveforms_at": ("<u8", 227),
    "extended_at": ("<u8", 235),
    "extended_count": ("<u4", 243),
    "counts": ("16<u8", 247),
}
_HEADER = np.dtype(_FIELDS)
_RECORD, _EXTENDED = (
    np.dtype([("reserved", "<u2"), ("user", "S16"), ("number", "<u2"), ("length", length), ("description", "S32")])
    for length in ("<u2", "<u8")
)
_HEADER_SIZES = (227, 227, 227, 235, 375, 393)  # by minor version
INTERNAL_WAVEFORMS, EXTERNAL_WAVEFORMS, WKT = 1 << 1, 1 << 2, 1 << 4  # bits of "encoding"
COMPRESSED = 1 << 7  # a bit of "point_format"

Kind = tuple[bytes, int]  # a record's user and number
LASZIP, WKT_RECORD = (b"laszip encoded", 22204), (b"LASF_Projection", 2112)
GEOTIFF_KEYS = (b"LASF_Projection", 34735)
GEOTIFF = {GEOTIFF_KEYS, (b"LASF_Projection", 34736), (b"LASF_Projection", 34737)}


class Record(NamedTuple):
    """One that comes before the points."""

    head: np.ndarray  # of `_RECORD`
    contents: bytes

    @classmethod
    def new(cls, kind: Kind, description: bytes, contents: bytes) -> "Record":
        return cls(np.array((0, *kind, len(contents), description), _RECORD), contents)

    @property
    def kind(self) -> Kind:
        return _kind(self.head)


class Extended(NamedTuple):
    """A record that comes after the points. It stays in the file, since waveforms may be gigabytes."""

    kind: Kind
    start: int
    end: int

    def read(self, file: BinaryIO) -> bytes:
        return file.read(self.end - file.seek(self.start + _EXTENDED.itemsize))


@dataclasses.dataclass
class Envelope:
    standard_header: bytearray  # with zeros for the fields of later versions
    custom_header: bytes
    records: list[Record]
    padding: bytes
    extended: list[Extended]
    waveforms: Extended | None  # where the header says that they are, if a record is there
    file_size: int

    @property
    def header(self) -> np.ndarray:
        """A view, whose fields can be set."""
        return np.frombuffer(self.standard_header, _HEADER, 1).reshape(())

    @property
    def after_points(self) -> int:
        """Where the first record after the points starts, or the file ends."""
        return min([self.file_size, *(record.start for record in [*self.extended, self.waveforms] if record)])

    def contents(self, file: BinaryIO, kind: Kind) -> list[bytes]:
        """Of each record of that kind, before the points or after them."""
        before = [record.contents for record in self.records if record.kind == kind]
        return before + [record.read(file) for record in self.extended if record.kind == kind]

    def before_points(self) -> bytes:
        size = _HEADER_SIZES[self.header["minor_version"]]
        records = b"".join(record.head.tobytes() + record.contents for record in self.records)
        self.header["size"], self.header["record_count"] = size + len(self.custom_header), len(self.records)
        self.header["points_at"] = size + len(self.custom_header) + len(records) + len(self.padding)
        return bytes(self.standard_header[:size]) + self.custom_header + records + self.padding


def read_envelope(file: BinaryIO) -> Envelope:
    """Raises `EOFError` or `ValueError` at once if the parts do not fit in the file, whatever counts it claims."""
    file_size = file.seek(0, os.SEEK_END)

    def take(count: int, end: int) -> bytes:
        if not 0 <= count <= min(end, file_size) - file.tell():
            raise EOFError("its header or its records are incomplete")
        return file.read(count)

    file.seek(0)
    start = take(_HEADER_SIZES[0], file_size)
    if not start.startswith(b"LASF") or start[25] >= len(_HEADER_SIZES):
        raise ValueError("it does not start as LAS 1.0 to 1.5 do")
    start += take(_HEADER_SIZES[start[25]] - len(start), file_size)
    envelope = Envelope(bytearray(start.ljust(_HEADER_SIZES[-1], b"\0")), b"", [], b"", [], None, file_size)
    header, points_at = envelope.header, int(envelope.header["points_at"])
    envelope.custom_header = take(int(header["size"]) - len(start), points_at)
    for _ in range(header["record_count"]):
        head = np.frombuffer(take(_RECORD.itemsize, points_at), _RECORD).reshape(()).copy()
        envelope.records.append(Record(head, take(int(head["length"]), points_at)))
    envelope.padding = take(points_at - file.tell(), points_at)

    place = int(header["extended_at"])
    for _ in range(header["extended_count"]):
        if not (record := _extended_at(file, place, envelope)):
            raise EOFError("its extended records are incomplete")
        envelope.extended.append(record)
        place = record.end
    envelope.waveforms = _extended_at(file, int(header["waveforms_at"]), envelope)
    return envelope


def _extended_at(file: BinaryIO, place: int, envelope: Envelope) -> Extended | None:
    """`None` unless a whole record starts there."""
    if not int(envelope.header["points_at"]) <= place <= envelope.file_size - _EXTENDED.itemsize:
        return None
    file.seek(place)
    head = np.frombuffer(file.read(_EXTENDED.itemsize), _EXTENDED).reshape(())
    end = file.tell() + int(head["length"])
    return Extended(_kind(head), place, end) if end <= envelope.file_size else None


def _kind(head: np.ndarray) -> Kind:
    return head["user"].item().split(b"\0")[0], int(head["number"])
