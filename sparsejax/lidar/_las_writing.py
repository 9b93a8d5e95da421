"""Writes a copy of a LAS or LAZ file that differs only in the classes."""

import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import laspy
import lazrs
import numpy as np

from sparsejax.lidar._errors import ScanError
from sparsejax.lidar._geotiff import vertical_code
from sparsejax.lidar._las_envelope import EXTERNAL_WAVEFORMS, INTERNAL_WAVEFORMS, LASZIP, Kind, Record
from sparsejax.lidar._las_opening import open_las
from sparsejax.lidar._las_systems import read_tags
from sparsejax.lidar._las_widening import FLAGGED, LARGEST_LEGACY_CODE, WIDER, widen_envelope, widen_points
from sparsejax.lidar._scan import CHUNK

_COPC = b"copc"  # its records locate chunks, which move when they are compressed again
_BUFFER = 1 << 24  # bytes


class ClassifiedCopy:
    """The plan of a copy. Making it raises whatever would stop the copy from being written.

    Args:
        path: the original.
        largest: the largest class that the copy must hold, at most 255.
    """

    def __init__(self, path: Path, largest: int) -> None:
        self._path = path
        self.remarks: list[str] = []  # what its user should be warned of, once it is written
        with open_las(path) as (reader, envelope):
            header = reader.header
        self._header, self._envelope = header, envelope
        self.widens = largest > LARGEST_LEGACY_CODE and header.point_format.id in WIDER and header.point_count > 0
        replaced: set[Kind] = set()
        if self.widens:
            tags = read_tags(path, envelope)
            replaced = widen_envelope(path, envelope, header, tags)
            if (code := vertical_code(tags.keys)) and not tags.system.heights:
                self.remarks.append(f"its GeoTIFF vertical code {code} is no EPSG datum, so the copy's WKT lacks it")
        envelope.records = [record for record in envelope.records if record.kind[0] != _COPC]
        self._dropped = [record for record in envelope.extended if record.kind[0] == _COPC or record.kind in replaced]
        self._codec = self._new_codec() if header.are_points_compressed else None

    @property
    def size(self) -> int:
        """In bytes, roughly."""
        return self._envelope.file_size * (2 if self.widens else 1)

    def write(self, codes: np.ndarray, copy: BinaryIO) -> None:
        """`codes [N]` are the new classes, and `copy` is an empty file."""
        if len(codes) != self._header.point_count:
            raise ScanError(self._path, f"it has {self._header.point_count} points, but codes has {len(codes)}")
        copy.write(self._envelope.before_points())
        if self._codec:
            self._compress(self._points(codes), copy)
        else:
            copy.writelines(rows.data for rows in self._points(codes))
        self._write_tail(copy)
        copy.seek(0)
        copy.write(self._envelope.before_points())
        if self._envelope.header["encoding"] & EXTERNAL_WAVEFORMS:
            self.remarks.append("its waveforms are in a .wdp file, which the copy needs too, under its own name")

    def check_codec(self) -> None:
        """lazrs garbles the waveform fields of some files from scanners with several channels."""
        if not self._codec or self._header.point_format.id not in (9, 10):
            return
        with open_las(self._path) as (reader, _):
            for chunk in reader.chunk_iterator(CHUNK):
                original, again = np.frombuffer(chunk.array, np.uint8), np.empty(chunk.array.nbytes, np.uint8)
                self._compress([original], compressed := io.BytesIO())
                compressed.seek(0)
                lazrs.LasZipDecompressor(compressed, self._codec.record_data()).decompress_many(again)
                if not np.array_equal(original, again):
                    raise ScanError(self._path, "lazrs would damage its waveform fields; give it uncompressed, as .las")

    def _compress(self, chunks: Iterable[np.ndarray], copy: BinaryIO) -> None:
        try:
            compressor = lazrs.ParLasZipCompressor(copy, self._codec)
            for rows in chunks:
                compressor.compress_many(rows.reshape(-1))
            compressor.done()
        except lazrs.LazrsError as error:  # which is how it reports a full disk
            raise OSError(str(error)) from None

    def _new_codec(self) -> lazrs.LazVlr:
        point_format = self._header.point_format
        number = WIDER[point_format.id] if self.widens else point_format.id
        codec = lazrs.LazVlr.new_for_compression(number, point_format.num_extra_bytes)
        for place, record in enumerate(self._envelope.records):
            if record.kind == LASZIP:
                record.head["length"] = len(contents := bytes(codec.record_data()))
                self._envelope.records[place] = Record(record.head, contents)
        return codec

    def _points(self, codes: np.ndarray) -> Iterator[np.ndarray]:
        """Chunks of uint8 `[n, point size]`. Extra dimensions are carried along unread."""
        standard, done, by_return = laspy.PointFormat(self._header.point_format.id), 0, np.zeros(16, np.int64)
        flagged: Counter[int] = Counter()
        with open_las(self._path) as (reader, _):
            for chunk in reader.chunk_iterator(CHUNK):
                rows = np.frombuffer(chunk.array, np.uint8).reshape(len(chunk), -1)
                points = laspy.PackedPointRecord.from_buffer(rows[:, : standard.size].copy(), standard)
                new = codes[done : done + len(rows)]
                if self.widens:
                    points = widen_points(points, new)
                    flagged.update(new[new != np.asarray(points["classification"])].tolist())
                else:
                    points["classification"] = new
                yield np.hstack(
                    [np.frombuffer(points.array, np.uint8).reshape(len(rows), -1), rows[:, standard.size :]]
                )
                done += len(rows)
                by_return += np.bincount(np.asarray(points["return_number"]), minlength=16)
        if self.widens:
            self._envelope.header["counts"] = [done, *by_return[1:]]
        for code, count in sorted(flagged.items()):
            flag, instead = FLAGGED[code]
            self.remarks.append(
                f"the copy's point format reserves class {code}, so the {count} points that kept it have the {flag} "
                f"flag and class {instead} there"
            )

    def _write_tail(self, copy: BinaryIO) -> None:
        """Copies what follows the points, and makes the header point at it."""
        envelope, header, base = self._envelope, self._header, copy.seek(0, os.SEEK_END)
        if header.are_points_compressed:
            first = envelope.after_points
        else:
            first = header.offset_to_point_data + header.point_count * header.point_format.size
        edges = [first, *(edge for record in self._dropped for edge in (record.start, record.end)), envelope.file_size]
        with self._path.open("rb") as file:
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                for place in range(file.seek(start), end, _BUFFER):
                    copy.write(file.read(min(_BUFFER, end - place)))

        def moved(place: int) -> int:
            return base + place - first - sum(each.end - each.start for each in self._dropped if each.start < place)

        if envelope.extended:
            kept = [record for record in envelope.extended if record not in self._dropped]
            envelope.header["extended_at"] = moved(kept[0].start) if kept else 0
            envelope.header["extended_count"] = len(kept)
        if envelope.waveforms and envelope.waveforms.start >= first:
            envelope.header["waveforms_at"] = moved(envelope.waveforms.start)
        elif envelope.header["waveforms_at"] and envelope.header["encoding"] & INTERNAL_WAVEFORMS:
            self.remarks.append("its header points at waveforms that it does not hold, and that of the copy does not")
            envelope.header["waveforms_at"] = 0
            envelope.header["encoding"] ^= INTERNAL_WAVEFORMS
