"""Reads a cloud of any format, and checks that its coordinates make sense."""

from pathlib import Path

import numpy as np

from sparsejax.cli._segment.errors import Refusal
from sparsejax.cli._segment.files.arrays import read_bin, read_npz
from sparsejax.cli._segment.files.scan import Scan, Unit

STRAY_DISTANCE = 10_000.0  # metres beyond nearly all other points


def read_scan(path: Path, columns: int | None = None, unit: Unit | None = None, thorough: bool = False) -> Scan:
    """Reads LAS, LAZ, `.npz`, or a `.bin` of `columns` values a point. `unit` overrules the file's own.

    If `thorough`, even the parts that only a classified copy needs are decoded.
    """
    try:
        scan = _read(path, columns, unit, thorough)
    except FileNotFoundError as error:
        raise Refusal(error.filename, "no such file") from None
    except OSError as error:
        raise Refusal(error.filename or path, error.strerror) from None
    scan.unit = unit or scan.unit
    return scan


def _read(path: Path, columns: int | None, unit: Unit | None, thorough: bool) -> Scan:
    with path.open("rb") as file:
        if not file.read(1):
            raise Refusal(path, "the file is empty")
    match path.suffix.lower():
        case ".las" | ".laz":
            from sparsejax.cli._segment.files.las_reading import read_las  # only this needs laspy and pyproj

            return read_las(path, unit, thorough)
        case ".npz":
            return read_npz(path)
        case ".bin":
            return read_bin(path, columns)
    raise Refusal(path, "unknown format; expected .las, .laz, .bin or .npz")


def strays(scan: Scan) -> np.ndarray:
    """bool `[N]`: the points that lie absurdly far out, as one with a damaged coordinate does."""
    found = np.zeros(len(scan), bool)
    few = min(max(len(scan) // 1000, 3), (len(scan) - 1) // 2)
    for along, metres in zip(scan.stored.T, abs(scan.metres), strict=True):
        low, high = np.partition(along, [few, -1 - few])[[few, -1 - few]].astype(np.float64)
        found |= (along < low - STRAY_DISTANCE / metres) | (along > high + STRAY_DISTANCE / metres)
    return found


def refuse_unnamed_degrees(scan: Scan) -> None:
    """In degrees a survey is less than one wide, and far taller than that."""
    if scan.unit or scan.aside.all():
        return
    kept = [along[~scan.aside] for along in scan.stored.T]
    box = np.array([[along.min() for along in kept], [along.max() for along in kept]]) * scan.scale + scan.offset
    *widths, height = abs(box[1] - box[0])
    if (abs(box[:, :2]) <= 360).all() and 0 < max(widths) < min(1, height / 20):
        raise Refusal(
            scan.path,
            f"it names no coordinate system, and seems to be in degrees: it is {max(widths):.2g} wide and "
            f"{height:.3g} high; reproject it, or give --unit if these are lengths",
        )
