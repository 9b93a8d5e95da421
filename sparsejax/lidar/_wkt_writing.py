"""Writes a coordinate system as the WKT that the point formats of LAS 1.4 need."""

from typing import Any

import pyproj

from sparsejax.lidar._systems import System, same_length

_UNKNOWN_PLANE = 'LOCAL_CS["unknown",UNIT["metre",1],AXIS["Easting",EAST],AXIS["Northing",NORTH]]'
_UNKNOWN_HEIGHTS = 'VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]'


def as_wkt(whole: pyproj.CRS) -> str:
    try:
        return whole.to_wkt("WKT1_GDAL")  # the dialect that LAS 1.4 names
    except pyproj.exceptions.CRSError:  # it lacks some newer projections
        return whole.to_wkt()


def assembled(system: System) -> pyproj.CRS:
    """Its units may be other than those of its parts. Raises `CRSError` if the parts do not go together."""
    plane, heights, unit = system.plane or pyproj.CRS(_UNKNOWN_PLANE), system.heights, system.unit
    if unit:
        plane = _in_unit(plane, unit.horizontal)
    if not heights and unit and not same_length(unit.vertical, unit.horizontal):
        heights = pyproj.CRS(_UNKNOWN_HEIGHTS)
    if not heights:
        return plane
    if length := system.vertical or system.horizontal:
        heights = _in_unit(heights, length.metres)
    heights = _registered(heights) or heights
    return pyproj.crs.CompoundCRS(f"{plane.name} + {heights.name}", [plane, heights])


def _registered(heights: pyproj.CRS) -> pyproj.CRS | None:
    """EPSG's system with this datum, direction and unit, since other programs go by its code."""
    listed = pyproj.database.query_crs_info("EPSG", pyproj.enums.PJType.VERTICAL_CRS)
    return next(filter(heights.equals, (pyproj.CRS.from_epsg(each.code) for each in listed)), None)


def _in_unit(part: pyproj.CRS, metres: float) -> pyproj.CRS:
    if same_length(part.axis_info[0].unit_conversion_factor, metres):
        return part
    units = pyproj.get_units_map(auth_name="EPSG", category="linear").values()
    name = min(units, key=lambda unit: abs(unit.conv_factor - metres)).name
    described: dict[str, Any] = part.to_json_dict()
    own = described.get("source_crs", described)  # a system with a datum shift wraps the plain one
    own.pop("id", None)
    for axis in own["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": name, "conversion_factor": metres}
    return pyproj.CRS.from_json_dict(described)
