"""Finds the records that give a LAS file's coordinate system, and which of them counts."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import pyproj

from sparsejax.lidar._geotiff import Keys, keyed_system, names_plane, parse_keys
from sparsejax.lidar._las_envelope import GEOTIFF_KEYS, WKT, WKT_RECORD, Envelope, Kind
from sparsejax.lidar._systems import System

_WKT2, _LIBLAS_WKT, _PROJJSON = (b"LASF_Projection", 4224), (b"liblas", 2112), (b"PDAL", 4225)
TEXT_RECORDS = (WKT_RECORD, _WKT2, _LIBLAS_WKT, _PROJJSON)  # in order of preference


class Tags(NamedTuple):
    """All that a file says of its coordinate system."""

    system: System  # the one that counts
    text: pyproj.CRS | None  # from the first of `TEXT_RECORDS` that can be read
    text_kind: Kind | None
    keys: Keys
    present: bool  # whether it names a system at all, even one that cannot be read


def read_tags(path: Path, envelope: Envelope) -> Tags:
    """LAS 1.4 lets the header's WKT bit choose between WKT and GeoTIFF. The other fills in what that one lacks."""
    with path.open("rb") as file:
        directories = envelope.contents(file, GEOTIFF_KEYS)
        texts = [(kind, _text(each)) for kind in TEXT_RECORDS for each in envelope.contents(file, kind)]
    keys = next(filter(None, map(parse_keys, directories)), {})
    kind, parsed = _first_readable(texts)
    written, keyed = System.of(parsed) if parsed else System(), keyed_system(keys)
    system = written.completed_by(keyed) if envelope.header["encoding"] & WKT else keyed.completed_by(written)
    return Tags(system, parsed, kind, keys, any(text for _, text in texts) or names_plane(keys))


def _text(contents: bytes) -> str:
    return contents.split(b"\0")[0].decode(errors="replace").strip("'\" \n")


def _first_readable(texts: list[tuple[Kind, str]]) -> tuple[Kind | None, pyproj.CRS | None]:
    for kind, text in texts:
        with contextlib.suppress(pyproj.exceptions.CRSError, ValueError):
            return kind, pyproj.CRS.from_json(text) if kind == _PROJJSON else pyproj.CRS.from_wkt(text)
    return None, None
