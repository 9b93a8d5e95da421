"""What a LAS file's coordinate system says of its lengths."""

import contextlib
from pathlib import Path

import laspy
import pyproj
from laspy.vlrs.known import GeoKeyDirectoryVlr, WktCoordinateSystemVlr

from sparsejax.lidar._errors import ScanError
from sparsejax.lidar._scan import Unit

# GeoTIFF's keys, which LAS used before WKT, and the values of the first.
_MODEL, _PROJECTED_SYSTEM, _LINEAR_UNIT, _VERTICAL_SYSTEM, _VERTICAL_UNIT = 1024, 3072, 3076, 4096, 4099
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3

Length = tuple[str, float]  # a unit's name, and its metres


def read_unit(path: Path, header: laspy.LasHeader) -> Unit | None:
    """`None` if the file names none. Heights have the horizontal unit unless it gives them their own."""
    keys = _geotiff_keys(header)
    wkt = wkt_system(header)
    system = wkt or geotiff_system(header)
    model = None if wkt else keys.get(_MODEL)
    if model == _GEOGRAPHIC or (system and system.is_geographic):
        angle = system.axis_info[0].unit_name if system and system.is_geographic else "degree"
        raise ScanError(path, f"its coordinates are in {angle}s; reproject it to a system in metres or feet")
    if model == _GEOCENTRIC or (system and system.is_geocentric):
        raise ScanError(path, "its coordinates are geocentric, so z is not up; reproject it to a map projection")

    axes = system.axis_info if system else []
    lengths = {axis.direction == "up": (axis.unit_name, axis.unit_conversion_factor) for axis in axes}
    # Of GeoTIFF's keys, a unit overrules that of a system's code.
    keyed = [_length(keys.get(key)) for key in (_LINEAR_UNIT, _VERTICAL_UNIT)]
    horizontal, vertical = (
        (named or by_key) if wkt else (by_key or named)
        for named, by_key in zip((lengths.get(False), lengths.get(True)), keyed, strict=True)
    )
    if not (horizontal := horizontal or vertical):
        return None
    vertical = vertical or horizontal
    name = horizontal[0] if horizontal[0] == vertical[0] else f"{horizontal[0]}, with heights in {vertical[0]}"
    return Unit(name, horizontal[1], vertical[1])


def wkt_system(header: laspy.LasHeader) -> pyproj.CRS | None:
    for record in header.vlrs.get(WktCoordinateSystemVlr.__name__):
        with contextlib.suppress(pyproj.exceptions.CRSError):
            return record.parse_crs()
    return None


def geotiff_system(header: laspy.LasHeader) -> pyproj.CRS | None:
    """`None` unless the keys give it by a code."""
    keys, system = _geotiff_keys(header), None
    for record in header.vlrs.get(GeoKeyDirectoryVlr.__name__):
        with contextlib.suppress(pyproj.exceptions.CRSError):
            system = record.parse_crs()
    # For a projection that has no code, laspy gives the geographic system beneath it.
    if system is None or (system.is_geographic and (keys.get(_MODEL) == _PROJECTED or keys.get(_PROJECTED_SYSTEM))):
        return None
    with contextlib.suppress(pyproj.exceptions.CRSError, KeyError):
        heights = pyproj.CRS.from_epsg(keys[_VERTICAL_SYSTEM])
        return pyproj.crs.CompoundCRS(f"{system.name} + {heights.name}", [system, heights])
    return system


def has_system(header: laspy.LasHeader) -> bool:
    """Even one that cannot be read."""
    return bool(header.vlrs.get(WktCoordinateSystemVlr.__name__)) or names_geotiff_system(header)


def names_geotiff_system(header: laspy.LasHeader) -> bool:
    return bool(_geotiff_keys(header).keys() & {2048, _PROJECTED_SYSTEM})


def _geotiff_keys(header: laspy.LasHeader) -> dict[int, int]:
    records = header.vlrs.get(GeoKeyDirectoryVlr.__name__)
    return {key.id: key.value_offset for record in records for key in record.geo_keys if not key.tiff_tag_location}


def _length(code: int | None) -> Length | None:
    units = pyproj.get_units_map(auth_name="EPSG", category="linear").values() if code else ()
    return next(((unit.name, unit.conv_factor) for unit in units if unit.code == str(code)), None)
