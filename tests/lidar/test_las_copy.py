"""A classified copy differs from its original only in the classes. Offsets are those of the LAS 1.4 specification."""

import errno
import io
import struct

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.vlrlist import VLRList

from sparsejax.lidar import ScanError, ScanWarning, _las_writing, write_classified
from support.surveys import LABELS, POINTS, write_las

COUNT = 300
WAVEFORMS = struct.pack("<H16sHQ32s", 0, b"LASF_Spec", 65535, 9, b"") + b"waveforms"


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_las_writing, "CHUNK", 128)


def noise_las(rng, point_format, channels=1):
    """Every byte of its points is random, and it has two extra dimensions."""
    header = laspy.LasHeader(point_format=point_format)
    header.add_extra_dims([laspy.ExtraBytesParams("confidence", "u1", no_data=[7]), laspy.ExtraBytesParams("b", "f4")])
    header.vlrs.append(laspy.VLR("someone", 1, "a record", b"its contents"))
    las = laspy.LasData(header)
    las.points = laspy.PackedPointRecord.from_buffer(
        bytearray(rng.bytes(COUNT * header.point_format.size)), header.point_format
    )
    if point_format >= 6:
        las.scanner_channel = rng.integers(channels, size=COUNT)
        las.evlrs = VLRList([laspy.VLR("someone", 2, "", b"after the points")])
    return las


def copied(path, codes):
    codes = np.broadcast_to(codes, len(laspy.read(path))).astype(np.int32)
    write_classified(path, copy := path.with_stem("copy"), codes)
    return copy.read_bytes()


def parsed(contents):
    return laspy.read(io.BytesIO(contents))


def patch(path, offset, replacement):
    contents = bytearray(path.read_bytes())
    contents[offset : offset + len(replacement)] = replacement
    path.write_bytes(contents)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("point_format", range(11))
def test_only_the_classes_change(tmp_path, rng, point_format, suffix):
    (las := noise_las(rng, point_format)).write(path := tmp_path / f"a{suffix}")
    patch(path, 26, "Société".encode("latin-1"))
    patch(path, 58, "relevé\0 and more".encode() + bytes(15) + bytes(4))  # with no date
    assert copied(path, np.asarray(las.classification)) == path.read_bytes()

    las.classification = codes = rng.integers(32, size=COUNT)
    contents, start = copied(path, codes), laspy.read(path).header.offset_to_point_data
    assert parsed(contents).points.array.tobytes() == las.points.array.tobytes()
    assert contents[:235] == path.read_bytes()[:235] and contents[243:start] == path.read_bytes()[243:start]
    assert [record.record_data for record in parsed(contents).evlrs or []] == [b"after the points"] * (point_format > 5)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(("narrow", "wide"), [(0, 6), (1, 6), (2, 7), (3, 7), (4, 9), (5, 10)])
def test_a_large_code_gives_a_valid_las_1_4(tmp_path, rng, narrow, wide, suffix):
    las = noise_las(rng, narrow)
    las.header.add_crs(pyproj.CRS("EPSG:2154"))
    las.write(path := tmp_path / f"a{suffix}")
    copy = parsed(contents := copied(path, 64))
    assert (str(copy.header.version), copy.point_format.id) == ("1.4", wide) and set(copy.classification) == {64}
    assert copy.header.global_encoding.wkt and contents[107:131] == bytes(24)
    assert copy.header.parse_crs().to_epsg() == 2154 and not copy.vlrs.get("GeoKeyDirectoryVlr")
    assert copy.vlrs.get("WktCoordinateSystemVlr")[0].string.startswith("PROJCS[")
    assert copy.header.number_of_points_by_return.tolist() == np.bincount(las.return_number, minlength=16)[1:].tolist()
    np.testing.assert_allclose(copy.scan_angle * 0.006, las.scan_angle_rank, atol=0.003)
    for name in set(las.point_format.dimension_names) - {"classification", "scan_angle_rank"}:
        np.testing.assert_array_equal(copy[name], las[name], name)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("point_format", range(6))
def test_reserved_classes_become_flags(tmp_path, point_format, suffix):
    before, codes, marked = (
        np.tile(row, 40) for row in ([12, 12, 2, 8, 8, 2, 2], [12, 5, 12, 8, 5, 8, 64], [0] * 4 + [1, 0, 1])
    )
    path = write_las(tmp_path / f"a{suffix}", POINTS[:280], before, point_format, key_point=marked)
    with pytest.warns(ScanWarning) as warned:
        copy = parsed(copied(path, codes))
    assert list(copy.classification) == [1, 5, 12, 2, 5, 8, 64] * 40
    assert list(copy.overlap) == [1, 0, 0, 0, 0, 0, 0] * 40 and list(copy.key_point) == [0, 0, 0, 1, 1, 0, 1] * 40
    key_points, overlap = (str(each.message) for each in warned)
    assert "class 8, so the 40 points" in key_points and "class 12, so the 40 points" in overlap
    assert list(parsed(copied(path, before)).classification) == before.tolist()


@pytest.mark.parametrize("system", [{3072: 26910}, {3072: 26910, 4096: 5703}, {}])
def test_wkt_keeps_the_units_of_the_geotiff_keys(tmp_path, system):
    path = write_las(tmp_path / "a.las", point_format=1, keys={1024: 1, 3076: 9002, 4099: 9003} | system)
    factors = [axis.unit_conversion_factor for axis in parsed(copied(path, 64)).header.parse_crs().axis_info]
    np.testing.assert_allclose(factors, [0.3048, 0.3048, 1200 / 3937], rtol=1e-9)


def test_keys_that_cannot_become_wkt_are_refused(tmp_path):
    path = write_las(tmp_path / "a.las", point_format=1, keys={1024: 1, 2048: 4269, 3072: 32767, 3076: 9001})
    with pytest.raises(ScanError, match="no EPSG code"):
        copied(path, 32)


@pytest.mark.parametrize(
    ("source", "destination", "codes", "error", "message"),
    [
        ("a.las", "b.las", LABELS + 250, ValueError, "codes must be from 0 to 255.*got 256"),
        ("a.las", "b.las", LABELS - 3, ValueError, "codes must be from 0 to 255.*got -1"),
        ("a.las", "b.las", LABELS / 1, TypeError, "codes must be integers"),
        ("a.las", "b.las", LABELS[:, None], ValueError, r"codes must have shape \[N\]"),
        ("a.las", "b.las", LABELS[1:], ScanError, "it has 2000 points, but codes has 1999"),
        ("a.las", "b.laz", LABELS, ValueError, "destination must end in .las"),
        ("a.las", "./a.las", LABELS, ValueError, "destination must not be source"),
        ("a.las", None, LABELS, TypeError, "destination must be a str or a Path"),
        ("a.npz", "b.npz", LABELS, ValueError, "source must be a .las or .laz"),
        ("absent.las", "b.las", LABELS, FileNotFoundError, "absent.las"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, monkeypatch, source, destination, codes, error, message):
    monkeypatch.chdir(tmp_path)
    before = write_las(tmp_path / "a.las").read_bytes()
    with pytest.raises(error, match=message):
        write_classified(source, destination, codes)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_full_disk_leaves_the_earlier_copy(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "")

    earlier = copied(path := write_las(tmp_path / "a.las"), 2)
    monkeypatch.setattr(_las_writing.ClassifiedCopy, "_write_tail", fail)
    with pytest.raises(OSError, match=r"could not be written.*copy\.las") as raised:
        copied(path, 6)
    assert raised.value.errno == errno.ENOSPC
    assert {each.read_bytes() for each in tmp_path.iterdir()} == {path.read_bytes(), earlier}


@pytest.mark.parametrize("channels", [1, 4])
def test_compressed_waveform_fields_are_kept_or_refused(tmp_path, rng, channels):
    noise_las(rng, 9, channels).write(path := tmp_path / "a.laz")
    original = laspy.read(path)
    try:
        copy = parsed(copied(path, np.asarray(original.classification)))
    except ScanError:
        assert channels > 1
    else:
        assert copy.points.array.tobytes() == original.points.array.tobytes()


@pytest.mark.parametrize("code", [2, 64])
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_internal_waveforms_are_kept(tmp_path, rng, suffix, code):
    noise_las(rng, 4).write(path := tmp_path / f"a{suffix}")
    patch(path, 6, struct.pack("<H", 2))
    patch(path, 227, struct.pack("<Q", end := path.stat().st_size))
    patch(path, end, WAVEFORMS)
    copy = parsed(contents := copied(path, code))
    assert contents[copy.header.start_of_waveform_data_packet_record :] == WAVEFORMS
    assert [record.record_data for record in copy.evlrs or []] == [b"waveforms"] * (code == 64)


def test_a_pointer_to_missing_waveforms_is_cleared(tmp_path, rng):
    noise_las(rng, 4).write(path := tmp_path / "a.las")
    patch(path, 6, struct.pack("<H", 2))
    patch(path, 227, struct.pack("<Q", path.stat().st_size))
    with pytest.warns(ScanWarning, match="waveforms that it does not hold"):
        header = parsed(copied(path, 2)).header
    assert not header.start_of_waveform_data_packet_record and not header.global_encoding.value


def test_copc_becomes_plain_laz(tmp_path, rng):
    las = noise_las(rng, 7)
    las.vlrs.insert(0, laspy.VLR("copc", 1, "", bytes(160)))
    las.evlrs.insert(0, laspy.VLR("copc", 1000, "", bytes(32)))
    las.write(path := tmp_path / "a.copc.laz")
    copy = parsed(contents := copied(path, np.asarray(las.classification)))
    assert b"copc" not in contents and copy.points.array.tobytes() == las.points.array.tobytes()
    assert [record.record_data for record in copy.evlrs] == [b"after the points"]
