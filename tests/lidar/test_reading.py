"""What `read_scan` takes from each kind of file."""

import importlib.util
import pickle

import laspy
import numpy as np
import pytest
from laspy.vlrs.vlrlist import VLRList

from sparsejax.lidar import ScanError, ScanWarning, read_scan, simulate_scene, write_classified
from support.surveys import LABELS, POINTS, refusal, write_bin, write_las

US_FOOT = 1200 / 3937


@pytest.mark.parametrize("name", ["a.las", "a.laz", "A.LAZ"])
def test_las_keeps_survey_precision(tmp_path, name):
    points = np.array([[770_600.123, 6_277_600.456, 30]]) + np.arange(4)[:, None]
    scan = read_scan(write_las(tmp_path / name, points, [0, 1, 2, 64], withheld=[0, 0, 1, 0]))
    np.testing.assert_allclose(scan.points, points, rtol=0, atol=1e-3)
    assert scan.codes.tolist() == [0, 1, 2, 64] and scan.aside.tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("system", "horizontal", "vertical"),
    [
        ({}, 1, 1),
        ({"crs": "EPSG:2154"}, 1, 1),
        ({"crs": "EPSG:2992"}, 0.3048, 0.3048),
        ({"crs": "EPSG:2903", "point_format": 1}, US_FOOT, US_FOOT),
        ({"crs": "EPSG:2991+6360"}, 1, US_FOOT),
        ({"keys": {1024: 1, 3072: 26910, 4099: 9002}, "point_format": 1}, 1, 0.3048),
        ({"keys": {1024: 1, 2048: 4269, 3072: 32767, 3076: 9003}, "point_format": 1}, US_FOOT, US_FOOT),
    ],
)
def test_lengths_follow_the_files_unit(tmp_path, system, horizontal, vertical):
    path = write_las(tmp_path / "a.las", **system)
    np.testing.assert_allclose(
        read_scan(path).step_in_metres, np.array([horizontal, horizontal, vertical]) / 1000, rtol=1e-9
    )
    np.testing.assert_allclose(read_scan(path, unit="ft").step_in_metres, 0.0003048, rtol=1e-9)


@pytest.mark.parametrize(
    "system",
    [{"crs": "EPSG:4326"}, {"crs": "EPSG:4326", "point_format": 0}, {"keys": {1024: 2}, "point_format": 0}, {}],
)
def test_degrees_are_refused_by_name(tmp_path, system):
    path = write_las(tmp_path / "a.las", POINTS * [1e-5, 1e-5, 1] + [-94, 31, 0], scale=1e-7, **system)
    with pytest.raises(ScanError, match=r"a\.las: .* degrees"):
        read_scan(path)
    assert read_scan(path, unit="m").unit.name == "metre"


def test_only_absurdly_far_points_are_strays(tmp_path):
    points = POINTS.copy()
    points[5, 0], points[6, 2], points[7, 1] = 2e6, 300, 4000
    with pytest.warns(ScanWarning, match="set aside: 1, from point 5"):
        scan = read_scan(write_las(tmp_path / "a.las", points))
    assert np.flatnonzero(scan.aside).tolist() == [5]


def test_local_points_are_in_metres_from_the_corner_of_those_not_aside(tmp_path):
    feet = np.array([[636_010, 849_000, 110], [636_000, 849_100, 100], [635_000, 849_000, 100]], float)
    scan = read_scan(str(write_las(tmp_path / "a.las", feet, [2, 2, 2], crs="EPSG:2992", withheld=[0, 0, 1])))
    np.testing.assert_allclose(scan.local_points, [[3.048, 0, 3.048], [0, 30.48, 0], [-304.8, 0, 0]], atol=1e-9)


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_las_colours_have_16_bits(tmp_path, monkeypatch, name):
    monkeypatch.setattr("sparsejax.lidar._las_reading.CHUNK", 2)  # the first chunk is black
    path, three = tmp_path / name, (POINTS[:3], LABELS[:3])
    scan = read_scan(write_las(path, *three, 8, red=[0, 0, 255], blue=[0, 0, 1], nir=[3, 0, 256]))
    assert scan.colour.tolist() == [[0, 0, 0], [0, 0, 0], [65535, 0, 257]] and scan.infrared.tolist() == [3, 0, 256]
    assert scan.colour.dtype == scan.infrared.dtype == np.uint16
    scan = read_scan(write_las(path, *three, 3, green=[9, 0, 300]))
    assert scan.colour[:, 1].tolist() == [9, 0, 300] and scan.infrared is None
    for point_format in (1, 8):
        scan = read_scan(write_las(path, *three, point_format))
        assert scan.colour is None and scan.infrared is None


def test_npz_colours_have_16_bits(tmp_path):
    def read(**arrays):
        np.savez(tmp_path / "a.npz", points=POINTS[:1], **arrays)
        return read_scan(tmp_path / "a.npz")

    scan = read(colour=np.uint8([[255, 1, 0]]), infrared=[0.001])
    assert scan.colour.tolist() == [[65535, 257, 0]] and scan.infrared.tolist() == [66]
    scan = read(color=np.float16([[1, 0.25, np.nan]]), infrared=[0])
    assert scan.colour.tolist() == [[65535, 16384, 0]] and scan.infrared is None
    for wrong in ([[0.0, 0, 255]], [[0, 0, -1]], [[0, 0, 2**16]], [0, 0, 1]):
        with pytest.raises(ScanError, match="'colour' must hold"):
            read(colour=wrong)


def test_raw_sweeps(tmp_path, rng):
    points = (POINTS - 12).astype("f")
    kitti = write_bin(tmp_path / "kitti.bin", points, rng.random(2000))
    nuscenes = write_bin(tmp_path / "nuscenes.bin", points, rng.integers(0, 255, 2000), np.arange(2000) % 32)
    for path in (kitti, nuscenes):
        np.testing.assert_array_equal(read_scan(path).points, points)
    assert [read_scan(path).columns for path in (kitti, nuscenes, write_las(tmp_path / "a.las"))] == [4, 5, None]
    assert read_scan(write_bin(tmp_path / "six.bin", points, points), columns=6).columns == 6
    np.resize(np.array([0, 1, 40, 7 << 16 | 10], "<u4"), 2000).tofile(tmp_path / "kitti.label")
    assert read_scan(kitti).codes[:4].tolist() == [0, 1, 40, 10]

    unclear = write_bin(tmp_path / "unclear.bin", points, 255 * rng.random(2000))
    with pytest.raises(ScanError, match="say which with columns="):
        read_scan(unclear)
    np.testing.assert_array_equal(read_scan(unclear, columns=4).points, points)
    nuscenes.write_bytes(nuscenes.read_bytes()[:-16])
    with pytest.raises(ScanError, match="cut off"):
        read_scan(nuscenes)


def test_labels_are_found_from_inside_the_sweeps_folder(tmp_path, monkeypatch):
    sweep = write_bin(tmp_path / "velodyne/0.bin", POINTS, np.full(2000, 0.5))
    (tmp_path / "labels").mkdir()
    LABELS.astype("<u4").tofile(tmp_path / "labels/0.label")
    monkeypatch.chdir(sweep.parent)
    np.testing.assert_array_equal(read_scan(sweep.relative_to(sweep.parent)).codes, LABELS)


def test_npz(tmp_path):
    np.savez(tmp_path / "a.npz", points=np.zeros((3, 3)), labels=[0, 1, -100])
    assert read_scan(tmp_path / "a.npz").codes.tolist() == [0, 1, -1]
    for arrays, cause in [
        ({"xyz": np.zeros((3, 3))}, "'points'"),
        ({"points": np.zeros((3, 3)), "labels": [1]}, "'labels'"),
    ]:
        np.savez(tmp_path / "a.npz", **arrays)
        with pytest.raises(ScanError, match=cause):
            read_scan(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.las", "a.laz", "a.npz", "a.bin", "a.label"])
@pytest.mark.parametrize(("end", "cause"), [(0, "empty"), (101, "cut off"), (301, "cut off"), (-30, "cut off")])
def test_a_damaged_file_gets_one_line(tmp_path, name, end, cause):
    for las in ("a.las", "a.laz"):
        write_las(tmp_path / las)
    np.savez(tmp_path / "a.npz", points=POINTS, labels=LABELS)
    write_bin(tmp_path / "a.bin", POINTS, np.full(2000, 0.5))
    LABELS.astype("<u4").tofile(tmp_path / "a.label")
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:end])
    message = refusal("--train", tmp_path / name.replace(".label", ".bin"), "--out", tmp_path / "out")
    assert f"{path}: " in message and cause in message


@pytest.mark.parametrize("offset", [100, 243, 247], ids=["records", "extended records", "points"])
def test_an_absurd_count_is_refused(tmp_path, offset):
    contents = bytearray((path := write_las(tmp_path / "a.las")).read_bytes())
    contents[offset : offset + 4] = b"\xff" * 4
    path.write_bytes(contents)
    with pytest.raises(ScanError, match="cut off"):
        read_scan(path)


@pytest.mark.parametrize("scale", [0, np.nan, np.inf, 1e308])
def test_a_scale_that_gives_no_finite_positions_is_refused(tmp_path, scale):
    contents = bytearray((path := write_las(tmp_path / "a.las")).read_bytes())
    contents[131:139] = np.array(scale, "<f8").tobytes()
    path.write_bytes(contents)
    with pytest.raises(ScanError, match=r"its scales .* are damaged"):
        read_scan(path)


@pytest.mark.filterwarnings("error::sparsejax.lidar.ScanWarning")
@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("extended", [False, True])
def test_a_file_that_laspy_would_misread(tmp_path, suffix, extended):
    """It has texts in Latin-1, a dimension with a standard one's name, no valid date, and only the legacy count."""
    las = laspy.read(write_las(path := tmp_path / f"a{suffix}", crs="EPSG:2992"))
    las.add_extra_dims([laspy.ExtraBytesParams(name, "f4") for name in ("deviation", "intensitX")])
    las.vlrs.append(laspy.VLR("societe", 1, "", b""))
    if extended:
        las.evlrs = VLRList(las.vlrs.extract("WktCoordinateSystemVlr"))
    las.write(path)
    contents = bytearray(path.read_bytes())
    for plain, odd in [("Oregon", "Orégon"), ("deviation", "déviation"), ("societe", "société"), ("itX", "ity")]:
        contents = contents.replace(plain.encode(), odd.encode("latin-1"), 1)
    contents[90:94], contents[107:111], contents[247:255] = b"\0\0\1\0", contents[247:251], bytes(8)
    path.write_bytes(contents)
    scan = read_scan(path)
    assert scan.unit.name == "foot" and np.array_equal(scan.codes, LABELS)
    write_classified(path, copy := tmp_path / f"copy{suffix}", scan.codes)
    assert copy.read_bytes() == contents


def test_what_is_doubtful_is_remarked_on(tmp_path):
    path = write_las(tmp_path / "a.las", crs="EPSG:2992")
    path.write_bytes(path.read_bytes().replace(b"PROJCRS", b"UNKNOWN") + bytes(90))
    with pytest.warns(ScanWarning) as warned:
        read_scan(path)
    surplus, unit = (str(each.message) for each in warned)
    assert "a.las: it has room for 2003 points" in surplus and "without unit=" in unit
    assert {each.filename for each in warned} == {__file__}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: read_scan(3), TypeError, "path must be a str or a Path"),
        (lambda: read_scan("absent.laz"), FileNotFoundError, "absent.laz"),
        (lambda: read_scan(__file__), ScanError, "unknown format"),
        (lambda: read_scan("a.bin", columns=3), ValueError, "columns must be at least 4"),
        (lambda: read_scan("a.laz", unit="feet"), ValueError, "unit must be one of 'm', 'ft', 'us-ft'"),
        (lambda: simulate_scene(-1), ValueError, "seed must be at least 0"),
        (lambda: simulate_scene(0, size=np.nan), ValueError, "size must be finite"),
        (lambda: simulate_scene(0, density="high"), TypeError, "density must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_error_can_leave_a_worker_process(tmp_path):
    (path := tmp_path / "a.laz").touch()
    with pytest.raises(ValueError) as raised:
        read_scan(path)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (type(error), error.path, str(error)) == (ScanError, path, f"{path}: the file is empty")


def test_only_las_needs_the_extra(tmp_path, monkeypatch):
    path = write_las(tmp_path / "a.laz")
    np.savez(tmp_path / "a.npz", points=POINTS)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "lazrs" else True)
    assert len(read_scan(tmp_path / "a.npz")) == 2000
    for call in (lambda: read_scan(path), lambda: write_classified(path, tmp_path / "b.laz", LABELS)):
        with pytest.raises(ModuleNotFoundError, match=r"extra `las` \(lazrs not found\)"):
            call()
