"""Small point-cloud files, and ways to run `sparsejax segment` on them."""

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct

from sparsejax import cli
from sparsejax.lidar import simulate_scene

POINTS, LABELS = simulate_scene(0, size=25, density=3.2)  # 2,000: as floats, whole rows of four and of five


def write_las(path, points=POINTS, labels=LABELS, point_format=6, crs=None, keys=None, scale=0.001, **dimensions):
    """`keys` are GeoTIFF's."""
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = np.full(3, scale), points.min(0)
    if crs:
        header.add_crs(pyproj.CRS(crs))
    if keys:
        header.vlrs.append(record := GeoKeyDirectoryVlr())
        record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
        record.geo_keys_header.number_of_keys = len(keys)
    las = laspy.LasData(header)
    las.xyz, las.classification = points, labels
    for name, values in dimensions.items():
        las[name] = values
    path.parent.mkdir(parents=True, exist_ok=True)
    las.write(path)
    return path


def write_bin(path, points, *columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.column_stack([points, *columns]).astype("<f4").tofile(path)
    return path


def segment(*words):
    assert cli.main(["segment", *map(str, words)]) == 0


def refusal(*words):
    """The one line with which the command ends."""
    with pytest.raises(SystemExit) as stop:
        segment(*words)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code
