"""Rows that are NaN or infinite, where a beam had no echo."""

import numpy as np
import pytest
from matplotlib.image import imread

from sparsejax._migrate.segmenter_windows import Cutter, Network
from sparsejax.cli._segment.picture import draw
from sparsejax.lidar import ScanError, ScanWarning, read_scan
from sparsejax.lidar._reading import read_even_if_empty
from support.surveys import LABELS, POINTS, write_bin

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SIGNALLING_NAN = np.uint32(0x7F800001).view(np.float32)


def read_with_remarks(path, **options):
    with pytest.warns(ScanWarning) as warned:
        scan = read_scan(path, **options)
    assert {each.category for each in warned} == {ScanWarning}
    return scan, [each.message.cause for each in warned]


def npz_with_gaps(path, lost, points=POINTS):
    np.savez(path, points=np.where(lost[:, None], np.nan, points), intensity=np.where(lost, np.nan, POINTS[:, 2]))
    return path


@pytest.mark.parametrize("columns", [4, 5])
@pytest.mark.parametrize("echoes", [1999, 1000, 20, 1])
@pytest.mark.parametrize(
    ("position", "rest"), [(np.nan, np.nan), (np.nan, 0), (np.inf, -1), (-np.inf, np.inf), (SIGNALLING_NAN,) * 2]
)
def test_a_sweep_keeps_its_rows_and_its_columns(tmp_path, rng, columns, echoes, position, rest):
    others = [rng.random(2000)] if columns == 4 else [rng.integers(255, size=2000), np.arange(2000) % 32]
    table, lost = np.column_stack([POINTS - 12, *others]).astype("<f4"), rng.permutation(2000) >= echoes
    table[lost, :3], table[lost, 3:] = position, rest
    table.tofile(path := tmp_path / "a.bin")
    LABELS.astype("<u4").tofile(tmp_path / "a.label")
    scan, (remark,) = read_with_remarks(path)
    assert f"set aside: {2000 - echoes} of 2000, from point {np.flatnonzero(lost)[0]}" in remark
    assert scan.columns == columns and np.array_equal(scan.aside, lost) and np.array_equal(scan.codes, LABELS)
    kept = table[~lost].astype(float)
    np.testing.assert_array_equal(scan.local_points[~lost], kept[:, :3] - kept[:, :3].min(0))
    np.testing.assert_array_equal(scan.intensity[~lost], kept[:, 3])
    assert np.isnan(scan.points[lost]).all() and np.isfinite(scan.intensity).all()


def test_one_coordinate_is_enough_to_lose_a_row(tmp_path):
    points = POINTS.copy()
    points[1, 0], points[2, 1], points[3, 2] = np.nan, np.inf, -np.inf
    scan, _ = read_with_remarks(write_bin(tmp_path / "a.bin", points, np.full(2000, 0.5)))
    assert np.flatnonzero(scan.aside).tolist() == [1, 2, 3] and np.isnan(scan.local_points[1:4]).all()


def test_strays_and_degrees_are_found_among_mostly_empty_rows(tmp_path):
    points, lost = POINTS.copy(), np.arange(2000) % 20 > 0
    points[40, 0] = 2e6
    scan, (_, remark) = read_with_remarks(npz_with_gaps(tmp_path / "a.npz", lost, points))
    assert np.flatnonzero(scan.aside != lost).tolist() == [40] and "set aside: 1, from point 40" in remark
    with pytest.raises(ScanError, match="seems to be in degrees"):
        read_scan(npz_with_gaps(tmp_path / "a.npz", lost, POINTS * [1e-5, 1e-5, 1]))


@pytest.mark.parametrize(
    ("given", "expected"), [([np.nan, 1, 2, 9, np.inf], [2, 1, 2, 9, 2]), ([np.nan] * 5, [0, 0, 0, 0, 0])]
)
def test_a_point_that_lacks_only_its_intensity_is_kept(tmp_path, given, expected):
    np.savez(tmp_path / "a.npz", points=POINTS[:5], intensity=given, returns=[np.nan, 1, 1, 1, 2])
    scan, (remark,) = read_with_remarks(tmp_path / "a.npz")
    assert scan.intensity.tolist() == expected and not scan.aside.any() and f"taken for {expected[0]}:" in remark
    assert scan.echoes[:, 0].tolist() == [False, False, False, False, True]


def test_a_sweep_with_no_echo_is_all_aside(tmp_path):
    path = write_bin(tmp_path / "a.bin", np.full((20, 3), np.nan), np.zeros(20))
    scan, (remark,) = read_with_remarks(path)
    assert scan.aside.tolist() == [True] * 20 and np.isnan(scan.local_points).all() and "20 of 20" in remark
    np.full(80, np.nan, "<f4").tofile(path)  # 20 rows of four, or 16 of five
    with pytest.raises(ScanError, match="say which with columns="):
        read_scan(path)
    assert len(read_with_remarks(path, columns=5)[0]) == 16


@pytest.mark.filterwarnings("ignore::sparsejax.lidar.ScanWarning")
@pytest.mark.parametrize(
    ("rows", "echoes", "seen"), [(2000, 200, True), (2000, 200, False), (9, 0, True), (0, 0, True)]
)
def test_the_picture_is_that_of_the_other_rows(tmp_path, rows, echoes, seen):
    def picture(points):
        np.savez(tmp_path / "a.npz", points=points)
        scan, codes = read_even_if_empty(tmp_path / "a.npz"), LABELS[: len(points)]
        draw(tmp_path / "a.png", scan, ~scan.aside & seen, codes, np.full(len(scan), -1), np.zeros(len(scan), bool))
        return imread(tmp_path / "a.png")

    with_gaps = np.concatenate([POINTS[:echoes], np.full((rows - echoes, 3), np.inf)])
    np.testing.assert_array_equal(picture(with_gaps), picture(POINTS[:echoes]))


def test_a_version_1_window_is_that_of_the_other_rows(tmp_path):
    model, lost = Network([2, 6], 0.5, [4], 4096, 0), np.arange(2000) % 10 > 0
    np.savez(tmp_path / "whole.npz", points=POINTS[~lost], intensity=POINTS[~lost, 2])
    cutter = Cutter(read_with_remarks(npz_with_gaps(tmp_path / "a.npz", lost))[0], model)
    np.testing.assert_array_equal(cutter.near, ~lost)
    expected = Cutter(read_scan(tmp_path / "whole.npz"), model).around(7)[1]
    for found, wanted in zip(cutter.around(7)[1], expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
