"""The segmentation example and its readers, on generated files."""

import os
import subprocess
import sys

import laspy
import numpy as np
import pytest
import scans
import segment
from scene import simulate_scene


def write_las(path, points, labels, point_format=6):
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = np.full(3, 0.001), points.min(0)
    las = laspy.LasData(header)
    las.xyz, las.classification = points, labels
    las.write(path)
    return path


def write_bin(path, points, *columns):
    np.column_stack([points, *columns]).astype("<f4").tofile(path)
    return path


@pytest.fixture(scope="module")
def small():
    points, labels = simulate_scene(0, size=25, density=3.2)
    assert len(points) == 2000  # as floats, whole rows of four and of five
    return points, labels


@pytest.mark.parametrize("name", ["a.las", "a.laz", "A.LAZ"])
def test_las_keeps_survey_precision_and_skips_codes_0_and_1(tmp_path, name):
    points = np.array([[770_600.123, 6_277_600.456, 30]]) + np.arange(4)[:, None]
    scan = scans.read_scan(write_las(tmp_path / name, points, [0, 1, 2, 64]))
    np.testing.assert_allclose(scan.points, points, rtol=0, atol=1e-3)
    assert scan.labels.tolist() == [-1, -1, 2, 64]


def test_raw_sweeps(tmp_path, small, rng):
    points = (small[0] - 12).astype("f")
    kitti = write_bin(tmp_path / "kitti.bin", points, rng.random(2000))
    nuscenes = write_bin(tmp_path / "nuscenes.bin", points, rng.integers(0, 255, 2000), np.arange(2000) % 32)
    for path in (kitti, nuscenes):
        np.testing.assert_array_equal(scans.read_scan(path).points, points)
    np.resize(np.array([0, 1, 40, 7 << 16 | 10], "<u4"), 2000).tofile(tmp_path / "kitti.label")
    assert scans.read_scan(kitti).labels[:4].tolist() == [-1, -1, 40, 10]

    unclear = write_bin(tmp_path / "unclear.bin", points, 255 * rng.random(2000))
    with pytest.raises(scans.ScanError, match="--columns"):
        scans.read_scan(unclear)
    np.testing.assert_array_equal(scans.read_scan(unclear, 4).points, points)
    nuscenes.write_bytes(nuscenes.read_bytes()[:-16])
    with pytest.raises(scans.ScanError, match="cut off"):
        scans.read_scan(nuscenes)


def test_npz_keeps_classes_0_and_1(tmp_path):
    np.savez(tmp_path / "a.npz", points=np.zeros((3, 3)), labels=[0, 1, -100])
    assert scans.read_scan(tmp_path / "a.npz").labels.tolist() == [0, 1, -1]
    for arrays, cause in [
        ({"xyz": np.zeros((3, 3))}, "'points'"),
        ({"points": np.zeros((3, 3)), "labels": [1]}, "'labels'"),
        ({"points": np.full((3, 3), np.nan)}, "point 0 is not finite"),
    ]:
        np.savez(tmp_path / "a.npz", **arrays)
        with pytest.raises(scans.ScanError, match=cause):
            scans.read_scan(tmp_path / "a.npz")


def failure(*argv):
    with pytest.raises(SystemExit) as stop:
        segment.main(list(map(str, argv)))
    assert "\n" not in stop.value.code
    return stop.value.code


@pytest.mark.parametrize("name", ["a.las", "a.laz", "a.npz", "a.bin", "a.label"])
@pytest.mark.parametrize(("end", "cause"), [(0, "empty"), (101, "cut off"), (301, "cut off"), (-30, "cut off")])
def test_a_damaged_file_gets_one_line(tmp_path, small, name, end, cause):
    for las in ("a.las", "a.laz"):
        write_las(tmp_path / las, *small)
    np.savez(tmp_path / "a.npz", points=small[0], labels=small[1])
    write_bin(tmp_path / "a.bin", small[0], np.full(2000, 0.5))
    small[1].astype("<u4").tofile(tmp_path / "a.label")
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:end])
    message = failure("--train", tmp_path / name.replace(".label", ".bin"), "--out", tmp_path / "out")
    assert f"{path}: " in message and cause in message


def test_other_refusals(tmp_path, small):
    good, out = write_las(tmp_path / "a.laz", *small), ("--out", tmp_path)
    assert "b.laz: no such file" in failure("--train", good, "--test", tmp_path / "b.laz", *out)
    assert "no labelled points" in failure("--train", write_las(tmp_path / "b.las", small[0], 0 * small[1]), *out)
    assert "would replace" in failure("--train", good, "--test", good, write_las(tmp_path / "a.las", *small), *out)
    copy = write_las(tmp_path / "a_classified.laz", *small)
    assert f"{copy}: the results of a.laz would overwrite it" in failure("--train", copy, "--test", good, *out)
    (tmp_path / "model").mkdir()
    assert "not a saved model" in failure("--train", good, *out)
    assert "not a saved model" in failure("--load", tmp_path / "model", "--test", good, *out)


def test_an_old_las_format_is_widened_for_large_codes(tmp_path, small):
    scan = scans.read_scan(write_las(tmp_path / "a.las", *small, point_format=1))
    scans.write_results(scan, np.full(2000, 64), tmp_path)
    copy = laspy.read(tmp_path / "a_classified.las")
    assert (np.asarray(copy.classification) == 64).all()
    np.testing.assert_array_equal(copy.xyz, scan.points)


def run_example(*argv):
    """With XLA's optimisations, as a user runs it."""
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    return subprocess.check_output([sys.executable, segment.__file__, *argv], env=environment, text=True)


@pytest.mark.slow
def test_the_demo_learns_and_its_saved_model_classifies_other_files(tmp_path, rng):
    printed = run_example("--out", tmp_path, "--int8")
    assert "simulated scene" in printed
    floating, integer = (float(rest.split()[0]) for rest in printed.split("mean IoU")[1:])
    assert floating > 0.8 and integer > floating - 0.01

    points, labels = simulate_scene(2)
    np.savez(tmp_path / "same.npz", points=points)
    # Scattered points have a voxel each, which overflows the fitted capacities.
    np.savez(tmp_path / "scattered.npz", points=rng.uniform(0, 300, (9000, 3)))
    np.savez(tmp_path / "one.npz", points=np.zeros((1, 3)))
    survey = write_las(tmp_path / "survey.LAZ", points + np.array([770_000, 6_277_000, 0]), labels)
    before = survey.read_bytes()
    printed = run_example("--load", tmp_path / "model", "--test", survey, *tmp_path.glob("*.npz"), "--out", tmp_path)

    np.testing.assert_array_equal(np.load(tmp_path / "same.npy"), np.load(tmp_path / "simulated.npy"))
    codes = np.load(tmp_path / "survey.npy")
    assert (codes == labels).mean() > 0.9 and survey.read_bytes() == before
    np.testing.assert_array_equal(laspy.read(tmp_path / "survey_classified.laz").classification, codes)
    assert [np.load(tmp_path / f"{name}.npy").shape for name in ("scattered", "one")] == [(9000,), (1,)]
    assert (tmp_path / "survey.png").read_bytes().startswith(b"\x89PNG")
    assert "survey.LAZ: class 6 IoU" in printed
