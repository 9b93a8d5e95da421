"""GeoTIFF's keys, in which LAS gave a coordinate system before it had WKT."""

import contextlib
import dataclasses

import numpy as np
import pyproj

from sparsejax.lidar._systems import Length, System

_MODEL, _GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM, _LINEAR_UNIT = 1024, 2048, 3072, 3076
_VERTICAL_SYSTEM, _VERTICAL_DATUM, _VERTICAL_UNIT = 4096, 4098, 4099
_USER_DEFINED = 32767
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3  # values of _MODEL

Keys = dict[int, int]


def parse_keys(directory: bytes) -> Keys:
    """Those whose value is a code. The others point into records of text and of floats."""
    rows = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:]
    return {key: value for key, elsewhere, _, value in rows.tolist() if value and not elsewhere}


def names_plane(keys: Keys) -> bool:
    """Even one that has no EPSG code."""
    return bool(keys.keys() & {_GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM})


def vertical_code(keys: Keys) -> int | None:
    codes = map(keys.get, (_VERTICAL_SYSTEM, _VERTICAL_DATUM))
    return next((code for code in codes if code not in (None, _USER_DEFINED)), None)


def keyed_system(keys: Keys) -> System:
    """The key of a unit overrules the unit that goes with a system's code."""
    model = keys.get(_MODEL)
    # For a projection that has no code, the geographic system is only the one beneath it.
    projected = model == _PROJECTED or _PROJECTED_SYSTEM in keys
    flat = System.coded(keys.get(_PROJECTED_SYSTEM if projected else _GEOGRAPHIC_SYSTEM))
    if flat.angle and model != _GEOGRAPHIC and projected:
        flat = System()
    upright = _heights(keys) or flat
    angle = flat.angle or ("degree" if model == _GEOGRAPHIC else None)
    return dataclasses.replace(
        upright,
        plane=flat.plane,
        horizontal=None if angle else _length(keys.get(_LINEAR_UNIT)) or flat.horizontal,
        vertical=_length(keys.get(_VERTICAL_UNIT)) or upright.vertical,
        angle=angle,
        geocentric=flat.geocentric or model == _GEOCENTRIC,
    )


def _heights(keys: Keys) -> System | None:
    coded = System.coded(keys.get(_VERTICAL_SYSTEM))
    if coded.heights:
        return coded
    # GeoTIFF 1.0 lists the codes of datums, such as 5103 for NAVD88, as if they were systems. A datum has no unit.
    for code in filter(None, map(keys.get, (_VERTICAL_SYSTEM, _VERTICAL_DATUM))):
        with contextlib.suppress(pyproj.exceptions.CRSError):
            datum = pyproj.crs.Datum.from_epsg(code)
            return System(heights=pyproj.CRS(pyproj.crs.VerticalCRS(f"{datum.name} height", datum)))
    return None


def _length(code: int | None) -> Length | None:
    units = pyproj.get_units_map(auth_name="EPSG", category="linear").values() if code else ()
    return next((Length(unit.name, unit.conv_factor) for unit in units if unit.code == str(code)), None)
