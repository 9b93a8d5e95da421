"""Where a LAS file may keep its coordinate system, and what a widened copy makes of it."""

import struct

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.vlrlist import VLRList

from sparsejax._migrate.segmenter_windows import Cutter, Network
from sparsejax.lidar import ScanError, ScanWarning, read_scan, write_classified

pytestmark = pytest.mark.filterwarnings("error::sparsejax.lidar.ScanWarning")
FOOT, US_FOOT = 0.3048, 1200 / 3937
OREGON_FEET = pyproj.CRS("EPSG:2992")
XYZ = np.array([[0, 0, 10], [100, 0, 30], [0, 200, 40]], float)


def keys(values):
    rows = [(1, 1, 0, len(values)), *((key, 0, 1, value) for key, value in sorted(values.items()))]
    return laspy.VLR("LASF_Projection", 34735, "", b"".join(struct.pack("<4H", *row) for row in rows))


def text(contents, user="LASF_Projection", number=2112):
    return laspy.VLR(user, number, "", contents.encode() + b"\0")


def wkt(name):
    return text(pyproj.CRS(name).to_wkt("WKT1_GDAL"))


def tagged(path, *records, extended=(), wkt_bit=False):
    las = laspy.create(point_format=1, file_version="1.4")
    las.header.global_encoding.wkt = wkt_bit
    las.xyz = XYZ
    las.vlrs.extend(records)
    las.evlrs = VLRList([*extended, laspy.VLR("someone", 2, "", b"after the points")])
    las.write(path)
    return path


def lengths(path):
    unit = read_scan(path).unit
    return pytest.approx((unit.horizontal, unit.vertical), rel=1e-9)


def widened(path):
    """The copy's system as laspy reads it, and the numbers of its records."""
    write_classified(path, copy := path.with_stem("copy"), [64, 2, 2])
    header = laspy.read(copy).header
    assert header.global_encoding.wkt and header.evlrs[-1].record_data == b"after the points"
    numbers = [record.record_id for record in [*header.vlrs, *header.evlrs[:-1]] if record.record_id != 22204]
    return header.parse_crs(), sorted(numbers)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize("wkt_bit", [False, True])
@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize(
    ("record", "numbers"),
    [
        (keys({1024: 1, 3072: 2992}), [2112]),
        (wkt(OREGON_FEET), [2112]),
        (text(OREGON_FEET.to_wkt("WKT2_2019"), number=4224), [2112, 4224]),
        (text(OREGON_FEET.to_wkt("WKT1_GDAL"), user="liblas"), [2112, 2112]),
        (text(OREGON_FEET.to_json(), "PDAL", 4225), [2112, 4225]),
    ],
    ids=["GeoTIFF", "WKT", "WKT2", "liblas", "PROJJSON"],
)
def test_any_one_record_gives_the_system(tmp_path, record, numbers, extended, wkt_bit, suffix):
    before, after = ([], [record]) if extended else ([record], [])
    path = tagged(tmp_path / f"a{suffix}", *before, extended=after, wkt_bit=wkt_bit)
    assert lengths(path) == (FOOT, FOOT)
    system, found = widened(path)
    assert system.to_epsg() == 2992 and found == numbers


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize(("wkt_bit", "code", "metres"), [(True, 2992, FOOT), (False, 2991, 1)])
def test_the_wkt_bit_says_which_record_counts(tmp_path, wkt_bit, code, metres, extended):
    records = [wkt(OREGON_FEET), keys({1024: 1, 3072: 2991, 4099: 9001})]
    path = tagged(tmp_path / "a.las", *records * (not extended), extended=records * extended, wkt_bit=wkt_bit)
    assert lengths(path) == (metres, metres)
    system, numbers = widened(path)
    assert system.to_epsg() == code and numbers == [2112]


@pytest.mark.parametrize(
    ("records", "wkt_bit", "expected"),
    [
        ([text("damaged"), keys({3072: 2992})], True, "EPSG:2992"),
        ([text(""), text(OREGON_FEET.to_wkt(), number=4224)], True, "EPSG:2992"),
        ([wkt(OREGON_FEET), keys({1024: 1})], False, "EPSG:2992"),
        ([wkt(OREGON_FEET), keys({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002})], False, "EPSG:2992"),
        ([wkt(OREGON_FEET), keys({1024: 2, 2048: 4269})], True, "EPSG:2992"),
        ([wkt(OREGON_FEET), keys({3072: 2992, 4096: 5703})], True, "EPSG:2992+5703"),
        ([wkt("EPSG:2992+5703"), keys({3072: 2992})], False, "EPSG:2992+5703"),
        ([wkt("EPSG:2992+5703"), keys({3072: 2992, 4099: 9001})], False, "EPSG:2992+5703"),
        ([keys({3072: 7415})], False, "EPSG:28992+5709"),
    ],
)
def test_the_other_record_fills_in_what_is_missing(tmp_path, records, wkt_bit, expected):
    path, expected = tagged(tmp_path / "a.las", *records, wkt_bit=wkt_bit), pyproj.CRS(expected)
    assert lengths(path) == tuple(expected.axis_info[axis].unit_conversion_factor for axis in (0, -1))
    assert widened(path)[0].equals(expected)


@pytest.mark.parametrize("record", [text("damaged", number=4224), text("{", "PDAL", 4225), keys({3072: 32767})])
def test_a_system_that_cannot_be_read_is_remarked_on(tmp_path, record):
    with pytest.warns(ScanWarning, match="no unit can be read"):
        assert read_scan(tagged(tmp_path / "a.las", extended=[record])).unit is None


def test_an_axis_of_time_gives_no_length(tmp_path):
    time = 'TIMECRS["t",TDATUM["t",TIMEORIGIN[1980]],CS[TemporalMeasure,1],AXIS["t",future],TIMEUNIT["day",86400]]'
    record = text(f'COMPOUNDCRS["both",{OREGON_FEET.to_wkt()},{time}]', number=4224)
    assert lengths(tagged(tmp_path / "a.las", record)) == (FOOT, FOOT)


@pytest.mark.parametrize("code", [4326, 4978])
def test_a_file_that_needs_unit_can_be_widened(tmp_path, code):
    assert widened(tagged(tmp_path / "a.las", keys({2048: code})))[0].to_epsg() == code
    with pytest.raises(ScanError, match="no EPSG code"):
        widened(tagged(tmp_path / "a.las", keys({1024: 2})))


@pytest.mark.parametrize(
    ("records", "vertical"),
    [
        ([wkt("EPSG:2903+6357")], 1),
        ([text(pyproj.CRS("EPSG:2903+6358").to_wkt("WKT2_2019"), number=4224)], US_FOOT),
        ([text(pyproj.CRS("EPSG:2903+6357").to_wkt("WKT1_ESRI"))], 1),
        ([keys({3072: 2903, 4096: 6357})], 1),
        ([keys({3072: 2903, 4096: 6357, 4099: 9002})], FOOT),
        ([keys({3076: 9003, 4096: 6357})], 1),
        ([keys({3072: 2903, 4099: 9003}), wkt("EPSG:2903+6357")], US_FOOT),
    ],
)
def test_depths_become_heights(tmp_path, records, vertical):
    path, upright = tagged(tmp_path / "a.las", *records), np.array([[0, 0, 30], [100, 0, 10], [0, 200, 0]])
    axis = widened(path)[0].axis_info[-1]
    assert (axis.direction, axis.unit_conversion_factor) == ("down", pytest.approx(vertical, rel=1e-9))
    for scan in map(read_scan, (path, path.with_stem("copy"))):
        assert scan.z_down and scan.step_in_metres[2] < 0 < scan.unit.vertical
        np.testing.assert_allclose(scan.points, XYZ)
        np.testing.assert_allclose(scan.local_points, upright * [US_FOOT, US_FOOT, vertical], rtol=1e-9)
    np.testing.assert_allclose(read_scan(path, unit="ft").local_points, upright * FOOT, rtol=1e-9)


def test_a_version_1_model_sees_depths_as_heights(tmp_path):
    cutter = Cutter(read_scan(tagged(tmp_path / "a.las", wkt("EPSG:2991+6357"))), Network([2, 6], 0.5, [4], 64, 0))
    np.testing.assert_allclose(cutter.points[:, 2], [-20, -60, -80])


def test_a_depth_that_is_said_to_point_up_is_refused(tmp_path):
    contents = pyproj.CRS("EPSG:2903+6357").to_wkt("WKT1_GDAL").replace('AXIS["Depth",DOWN]', 'AXIS["Up",UP]')
    with pytest.raises(ScanError, match=r"points up, but the code of NAVD88 depth \(EPSG:6357\)"):
        read_scan(tagged(tmp_path / "a.las", text(contents)))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (wkt("EPSG:4978"), "geocentric"),
        (keys({1024: 3}), "geocentric"),
        (keys({2048: 4978}), "geocentric"),
        (wkt("EPSG:4326+5703"), "in degrees"),
        (keys({1024: 2, 3076: 9001}), "in degrees"),
        (keys({1024: 2, 2048: 4807}), "in grads"),
    ],
)
def test_a_tag_that_may_be_wrong_names_the_way_round_it(tmp_path, record, cause):
    with pytest.raises(ScanError, match=f"{cause}.*reproject.* unit= "):
        read_scan(path := tagged(tmp_path / "a.las", record))
    np.testing.assert_allclose(read_scan(path, unit="m").local_points, XYZ - [0, 0, 10])


@pytest.mark.parametrize(
    ("given", "code", "metres"),
    [
        ({3072: 26910, 4096: 5103}, 5703, 1),
        ({3072: 2903, 4096: 5103}, 6360, US_FOOT),
        ({3072: 2903, 4096: 5103, 4099: 9001}, 5703, 1),
        ({3072: 26910, 4096: 5103, 4099: 9002}, 8228, FOOT),
        ({3072: 26910, 4096: 5703, 4099: 9003}, 6360, US_FOOT),
        ({3072: 26910, 4096: 32767, 4098: 5103}, 5703, 1),
        ({3072: 27700, 4096: 5101}, 5701, 1),
        ({3072: 26910, 4096: 5102}, 7968, 1),
        ({3072: 2903, 4096: 5102}, 5702, US_FOOT),
        ({3072: 32650, 4096: 5104}, 5736, 1),
        ({3072: 32635, 4096: 5105}, 5705, 1),  # as a system, 5105 is a Norwegian projection
        ({3072: 32639, 4096: 5106}, 5611, 1),
        ({3072: 25832, 4096: 5215}, 5621, 1),
    ],
)
def test_a_vertical_datum_becomes_its_system(tmp_path, given, code, metres):
    path = tagged(tmp_path / "a.las", keys(given))
    assert read_scan(path).unit.vertical == pytest.approx(metres, rel=1e-9)
    plane, heights = widened(path)[0].sub_crs_list
    assert plane.to_epsg() == given[3072] and heights.to_json_dict()["id"] == {"authority": "EPSG", "code": code}


def test_a_datum_is_kept_in_a_unit_that_has_no_code(tmp_path):
    heights = widened(tagged(tmp_path / "a.las", keys({3072: 27700, 4096: 5101, 4099: 9002})))[0].sub_crs_list[1]
    assert heights.datum.name == "Ordnance Datum Newlyn" and heights.axis_info[0].unit_conversion_factor == FOOT


@pytest.mark.parametrize("code", [5030, 4326, 6326])
def test_a_vertical_code_that_is_lost_is_remarked_on(tmp_path, code):
    with pytest.warns(ScanWarning, match=f"vertical code {code}"):
        assert widened(tagged(tmp_path / "a.las", keys({3072: 32610, 4096: code})))[0].to_epsg() == 32610
