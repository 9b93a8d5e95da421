"""A valid file with no points, such as a tile at the edge of a survey."""

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.vlrlist import VLRList

from sparsejax.lidar import ScanError, read_scan, write_classified
from sparsejax.lidar._las_writing import ClassifiedCopy
from sparsejax.lidar._reading import read_even_if_empty


def empty_las(path, point_format=6, backend=None):
    """It is in degrees, for which a file with points would be refused."""
    las = laspy.create(point_format=point_format)
    las.header.add_crs(pyproj.CRS("EPSG:4269"))
    if point_format > 5:
        las.evlrs = VLRList([laspy.VLR("someone", 2, "", b"after the points")])
    las.write(path, laz_backend=backend)
    return path


@pytest.mark.parametrize("name", ["a.las", "a.laz", "a.npz"])
def test_only_the_internal_reader_takes_it(tmp_path, name):
    if (path := tmp_path / name).suffix == ".npz":
        np.savez(path, points=np.zeros((0, 3)), labels=np.zeros(0, int), colour=np.zeros((0, 3)))
    else:
        empty_las(path)
    scan = read_even_if_empty(path, thorough=True)
    assert len(scan) == 0 and scan.local_points.shape == (0, 3) and scan.echoes.shape == (0, 2)
    assert scan.codes.shape == scan.intensity.shape == scan.aside.shape == (0,) and scan.colour is None
    with pytest.raises(ScanError, match="it holds no points"):
        read_scan(path)
    path.write_bytes(b"")
    with pytest.raises(ScanError, match="the file is empty"):
        read_even_if_empty(path)


@pytest.mark.parametrize("point_format", [1, 3, 6, 10])
@pytest.mark.parametrize(
    ("suffix", "backend"), [(".las", None), (".laz", laspy.LazBackend.Lazrs), (".laz", laspy.LazBackend.LazrsParallel)]
)
def test_its_copy_is_empty_and_valid(tmp_path, suffix, backend, point_format):
    path = empty_las(tmp_path / f"a{suffix}", point_format, backend)
    write_classified(path, copy := path.with_stem("copy"), [])
    las = laspy.read(copy)
    assert len(las) == 0 and las.point_format.id == point_format and las.header.parse_crs().to_epsg() == 4269
    assert [record.record_data for record in las.evlrs or []] == [b"after the points"] * (point_format > 5)

    with (planned := path.with_stem("planned")).open("wb") as file:
        ClassifiedCopy(path, 64).write(np.zeros(0, int), file)
    assert planned.read_bytes() == copy.read_bytes()
