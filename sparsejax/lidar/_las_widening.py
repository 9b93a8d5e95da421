"""Turns point formats 0 to 5, which have five bits for the class, into those of LAS 1.4, which have eight."""

import contextlib
from pathlib import Path

import laspy
import numpy as np
import pyproj

from sparsejax.lidar._errors import ScanError
from sparsejax.lidar._geotiff import names_plane
from sparsejax.lidar._las_envelope import GEOTIFF, WKT, WKT_RECORD, Envelope, Kind, Record
from sparsejax.lidar._las_systems import TEXT_RECORDS, Tags
from sparsejax.lidar._systems import System
from sparsejax.lidar._wkt_writing import as_wkt, assembled

LARGEST_LEGACY_CODE = 31
WIDER = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}
# The wider formats reserve these classes, and have a flag for each. Model key-points are a thinned ground.
FLAGGED = {8: ("key_point", 2), 12: ("overlap", 1)}
_ANGLE_STEP = 0.006  # degrees


def widen_envelope(path: Path, envelope: Envelope, header: laspy.LasHeader, tags: Tags) -> set[Kind]:
    """The wider formats also need their coordinate system as WKT.

    The counts of points are left to the caller, as is dropping the extended records of the kinds that are returned.
    """
    wkt, replaced = _system_as_wkt(path, tags)
    narrow, wide = laspy.PointFormat(header.point_format.id), laspy.PointFormat(WIDER[header.point_format.id])
    envelope.header["minor_version"] = max(header.version.minor, 4)
    envelope.header["point_format"] += wide.id - narrow.id  # its high bit means "compressed"
    envelope.header["point_size"] += wide.size - narrow.size
    envelope.header["encoding"] |= WKT
    envelope.header["legacy_counts"] = 0
    if envelope.waveforms and not envelope.extended:  # LAS 1.3 has this one record, and does not count it
        envelope.extended = [envelope.waveforms]
    envelope.records = [record for record in envelope.records if record.kind not in replaced]
    for record in envelope.records:
        record.head["reserved"] = 0
    if wkt:
        envelope.records.append(Record.new(WKT_RECORD, b"OGC WKT", wkt.encode() + b"\0"))
    return replaced


def wide_codes(before: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The classes `[N]` that a widened copy holds, for the original's classes `before` and the new `codes`."""
    for reserved, (_, replacement) in FLAGGED.items():
        codes = np.where((before == reserved) & (codes == reserved), replacement, codes)
    return codes


def widen_points(points: laspy.PackedPointRecord, codes: np.ndarray) -> laspy.PackedPointRecord:
    """With the new classes."""
    wide = laspy.PackedPointRecord.from_point_record(points, laspy.PointFormat(WIDER[points.point_format.id]))
    wide["scan_angle"] = np.round(np.asarray(points["scan_angle_rank"]) / _ANGLE_STEP)  # laspy leaves it out
    wide["classification"] = written = wide_codes(np.asarray(points["classification"]), codes)
    for reserved, (flag, _) in FLAGGED.items():
        wide[flag] = np.asarray(wide[flag]) | ((codes == reserved) & (written != reserved))
    return wide


def _system_as_wkt(path: Path, tags: Tags) -> tuple[str | None, set[Kind]]:
    """The text of a new standard record, if one is needed, and the kinds of record that the copy must not keep."""
    if tags.text and tags.system.same_as(System.of(tags.text)):
        return (None, GEOTIFF) if tags.text_kind == WKT_RECORD else (as_wkt(tags.text), {*GEOTIFF, WKT_RECORD})
    if names_plane(tags.keys) or tags.system != System():
        return as_wkt(_from_keys(path, tags)), {*GEOTIFF, *TEXT_RECORDS}
    return None, GEOTIFF


def _from_keys(path: Path, tags: Tags) -> pyproj.CRS:
    system = tags.system
    if system.plane or not (names_plane(tags.keys) or system.angle or system.geocentric):
        with contextlib.suppress(pyproj.exceptions.CRSError):
            return assembled(system)
    raise ScanError(
        path,
        f"classes above {LARGEST_LEGACY_CODE} need LAS 1.4, but its GeoTIFF coordinate system has no EPSG code from "
        "which to write WKT; convert the file to LAS 1.4, or give those classes lower codes",
    )
