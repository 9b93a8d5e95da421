"""Reads LAS and LAZ in chunks, and keeps only the columns that a classifier needs."""

from pathlib import Path
from typing import Any

import laspy
import numpy as np

from sparsejax.lidar._colours import full_range
from sparsejax.lidar._errors import ScanError
from sparsejax.lidar._las_opening import open_las
from sparsejax.lidar._las_systems import read_tags
from sparsejax.lidar._scan import CHUNK, Scan, Unit, echoes_of
from sparsejax.lidar._systems import System

_Layer = laspy.DecompressionSelection
_NEEDED = _Layer.XY_RETURNS_CHANNEL | _Layer.Z | _Layer.CLASSIFICATION | _Layer.FLAGS | _Layer.INTENSITY
_NEEDED |= _Layer.RGB | _Layer.NIR
_ABSURD = 1e100  # below this, no scale or offset can make a coordinate overflow


def read_las(path: Path, unit: Unit | None, thorough: bool) -> tuple[Scan, list[str]]:
    """The scan, and what its user should be warned of. The arguments are those of `read_scan`."""
    with open_las(path, _Layer.all() if thorough else _NEEDED) as (reader, envelope):
        header, remarks = reader.header, []
        if not header.are_points_compressed:
            room = (envelope.after_points - header.offset_to_point_data) // header.point_format.size
            if room > header.point_count:
                remarks.append(f"it has room for {room} points, but only the header's {header.point_count} are read")
        if not header.point_count:
            # Its scales and its coordinate system describe nothing, so they cannot be wrong.
            return Scan(path, "las", **_columns_of_no_points(header)), remarks
        if not ((np.abs([header.scales, header.offsets]) < _ABSURD).all() and header.scales.all()):
            raise ScanError(path, f"its scales {header.scales} or offsets {header.offsets} are damaged")
        tags = read_tags(path, envelope)
        unit = unit or _unit_of(path, tags.system)
        z_down = _points_down(path, tags.system)
        if not unit and tags.present:
            remarks.append("no unit can be read from its coordinate system; it is taken for metres without unit=")
        # The header's count sizes nothing, since it may be damaged.
        parts = [_columns(points) for points in reader.chunk_iterator(CHUNK)]
    colour, infrared = (_band([part.pop(name) for part in parts]) for name in ("colour", "infrared"))
    columns: dict[str, Any] = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    scan = Scan(path, "las", **columns, scale=header.scales, offset=header.offsets, unit=unit, z_down=z_down)
    scan.colour, scan.infrared = colour, infrared
    return scan, remarks


def _unit_of(path: Path, system: System) -> Unit | None:
    if system.angle or system.geocentric:
        claim = f"in {system.angle}s" if system.angle else "geocentric, so z is not up"
        raise ScanError(
            path,
            f"its coordinates are {claim}; reproject it to a map projection, or give unit= if its tag is wrong",
        )
    return system.unit


def _points_down(path: Path, system: System) -> bool:
    if not system.points_down and (coded := system.coded_heights).points_down and coded.heights:
        raise ScanError(
            path,
            f"its WKT has a z axis that points up, but the code of {coded.heights.name} ({coded.heights.srs}), which "
            "points down; correct its coordinate system",
        )
    return system.points_down


def _columns(points: laspy.PackedPointRecord) -> dict[str, np.ndarray]:
    return {
        "stored": np.column_stack([points["X"], points["Y"], points["Z"]]),
        "codes": np.array(points["classification"]),
        "intensity": np.array(points["intensity"]),
        "echoes": echoes_of(np.asarray(points["return_number"]), np.asarray(points["number_of_returns"])),
        "aside": np.asarray(points["withheld"]).astype(bool),
        "colour": _channels(points, "red", "green", "blue"),
        "infrared": _channels(points, "nir")[:, 0],
    }


def _columns_of_no_points(header: laspy.LasHeader) -> dict[str, Any]:
    return _columns(laspy.PackedPointRecord.empty(header.point_format)) | {"colour": None, "infrared": None}


def _channels(points: laspy.PackedPointRecord, *names: str) -> np.ndarray:
    """uint16 `[n, names]`. Zeros take no memory, since many files have these fields and leave them empty."""
    if names[0] in points.point_format.standard_dimension_names and any(points.array[name].any() for name in names):
        return np.column_stack([points.array[name] for name in names])
    return np.broadcast_to(np.uint16(0), (len(points), len(names)))


def _band(parts: list[np.ndarray]) -> np.ndarray | None:
    return full_range(np.concatenate(parts)) if any(part.any() for part in parts) else None
