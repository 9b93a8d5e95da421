"""Turns point formats 0 to 5, which have five bits for the class, into those of LAS 1.4, which have eight."""

from pathlib import Path
from typing import Any

import laspy
import numpy as np
import pyproj

from sparsejax.lidar._errors import ScanError
from sparsejax.lidar._las_envelope import GEOTIFF, WKT, WKT_RECORD, Envelope, Record
from sparsejax.lidar._las_units import geotiff_system, names_geotiff_system, read_unit, wkt_system

LARGEST_LEGACY_CODE = 31
WIDER = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}
_ANGLE_STEP = 0.006  # degrees
_UNKNOWN_PLANE = 'LOCAL_CS["unknown",UNIT["metre",1],AXIS["Easting",EAST],AXIS["Northing",NORTH]]'
_UNKNOWN_HEIGHTS = 'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]'


def widen_envelope(path: Path, envelope: Envelope, header: laspy.LasHeader) -> None:
    """The wider formats also need their coordinate system as WKT. The counts of points are left to the caller."""
    narrow, wide = laspy.PointFormat(header.point_format.id), laspy.PointFormat(WIDER[header.point_format.id])
    envelope.header["minor_version"] = max(header.version.minor, 4)
    envelope.header["point_format"] += wide.id - narrow.id  # its high bit means "compressed"
    envelope.header["point_size"] += wide.size - narrow.size
    envelope.header["encoding"] |= WKT
    envelope.header["legacy_counts"] = 0
    if envelope.waveforms and not envelope.extended:  # LAS 1.3 has this one record, and does not count it
        envelope.extended = [envelope.waveforms]
    envelope.records = [record for record in envelope.records if record.kind not in GEOTIFF]
    for record in envelope.records:
        record.head["reserved"] = 0
    if not wkt_system(header) and (names_geotiff_system(header) or read_unit(path, header)):
        envelope.records = [record for record in envelope.records if record.kind != WKT_RECORD]
        envelope.records.append(Record.new(WKT_RECORD, b"OGC WKT", _wkt(path, header).encode() + b"\0"))


def widen_points(points: laspy.PackedPointRecord) -> laspy.PackedPointRecord:
    wide = laspy.PackedPointRecord.from_point_record(points, laspy.PointFormat(WIDER[points.point_format.id]))
    wide["scan_angle"] = np.round(np.asarray(points["scan_angle_rank"]) / _ANGLE_STEP)  # laspy leaves it out
    return wide


def _wkt(path: Path, header: laspy.LasHeader) -> str:
    """Of the system that the GeoTIFF keys give. Their units may be other than that system's own."""
    system = geotiff_system(header) if names_geotiff_system(header) else pyproj.CRS(_UNKNOWN_PLANE)
    unit = read_unit(path, header)
    try:
        if system and unit:
            plane, *heights = system.sub_crs_list or [system]
            parts = [_in_unit(plane, unit.horizontal)]
            if heights or unit.vertical != unit.horizontal:
                parts.append(_in_unit(heights[0] if heights else pyproj.CRS(_UNKNOWN_HEIGHTS), unit.vertical))
            whole = pyproj.crs.CompoundCRS(system.name, parts) if parts[1:] else parts[0]
            return whole.to_wkt("WKT1_GDAL")  # the dialect that LAS 1.4 names
    except pyproj.exceptions.CRSError:
        pass
    raise ScanError(
        path,
        f"classes above {LARGEST_LEGACY_CODE} need LAS 1.4, but its GeoTIFF coordinate system has no EPSG code from "
        "which to write WKT; convert the file to LAS 1.4, or give those classes lower codes",
    )


def _in_unit(system: pyproj.CRS, metres: float) -> pyproj.CRS:
    if np.isclose(system.axis_info[0].unit_conversion_factor, metres, rtol=1e-9, atol=0):
        return system
    units = pyproj.get_units_map(auth_name="EPSG", category="linear").values()
    name = min(units, key=lambda unit: abs(unit.conv_factor - metres)).name
    described: dict[str, Any] = {key: value for key, value in system.to_json_dict().items() if key != "id"}
    for axis in described["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": name, "conversion_factor": metres}
    return pyproj.CRS.from_json_dict(described)
