"""A header whose counts cannot be trusted. LAS 1.4 has the legacy count at byte 107, and the 64-bit one at 247."""

import struct

import numpy as np
import pytest

from sparsejax.lidar import ScanError, read_scan, write_classified
from sparsejax.lidar._reading import read_even_if_empty
from support.surveys import LABELS, write_las


def counted(path, legacy, wide):
    contents = bytearray(write_las(path).read_bytes())
    contents[107:111], contents[247:255] = struct.pack("<I", legacy), struct.pack("<Q", wide)
    path.write_bytes(contents)
    return path


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(
    ("legacy", "wide", "cause"),
    [
        (2000, 1500, r"2000 \(legacy\) and 1500 \(64-bit\)"),
        (1500, 2000, r"1500 \(legacy\) and 2000 \(64-bit\)"),
        (0, 0, "counts 0 points, but"),
    ],
)
def test_it_is_neither_read_nor_copied(tmp_path, suffix, legacy, wide, cause):
    path = counted(tmp_path / f"a{suffix}", legacy, wide)
    for read in (read_scan, read_even_if_empty):
        with pytest.raises(ScanError, match=cause):
            read(path)
    with pytest.raises(ScanError, match=cause):
        write_classified(path, path.with_stem("copy"), LABELS[:wide])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("legacy", "wide"), [(2000, 2000), (0, 2000), (2000, 0)])
def test_one_count_is_enough(tmp_path, legacy, wide):
    np.testing.assert_array_equal(read_scan(counted(tmp_path / "a.laz", legacy, wide)).codes, LABELS)


def test_a_file_with_too_few_points_is_not_copied(tmp_path):
    with pytest.raises(ScanError, match="promises 2001 points, and it holds 2000"):
        write_classified(counted(tmp_path / "a.las", 0, 2001), tmp_path / "copy.las", np.full(2001, 2))
