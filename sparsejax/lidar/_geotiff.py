"""GeoTIFF's keys, in which LAS gave a coordinate system before it had WKT."""

import dataclasses

import numpy as np
import pyproj

from sparsejax.lidar._systems import Length, System

_MODEL, _GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM, _LINEAR_UNIT = 1024, 2048, 3072, 3076
_VERTICAL_SYSTEM, _VERTICAL_UNIT = 4096, 4099
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3  # values of _MODEL

Keys = dict[int, int]


def parse_keys(directory: bytes) -> Keys:
    """Those whose value is a code. The others point into records of text and of floats."""
    rows = np.frombuffer(directory, "<u2", len(directory) // 8 * 4).reshape(-1, 4)[1:]
    return {key: value for key, elsewhere, _, value in rows.tolist() if value and not elsewhere}


def names_plane(keys: Keys) -> bool:
    """Even one that has no EPSG code."""
    return bool(keys.keys() & {_GEOGRAPHIC_SYSTEM, _PROJECTED_SYSTEM})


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
    return coded if coded.heights else None


def _length(code: int | None) -> Length | None:
    units = pyproj.get_units_map(auth_name="EPSG", category="linear").values() if code else ()
    return next((Length(unit.name, unit.conv_factor) for unit in units if unit.code == str(code)), None)
