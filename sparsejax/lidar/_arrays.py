"""Reads clouds that are plain arrays: `.npz`, and the `.bin` sweeps of KITTI and nuScenes."""

import os
import zipfile
from pathlib import Path

import numpy as np

from sparsejax.lidar._colours import from_array
from sparsejax.lidar._errors import ScanError
from sparsejax.lidar._scan import NO_CODE, Scan, make_scan


def read_npz(path: Path) -> Scan:
    if not zipfile.is_zipfile(path):
        raise ScanError(path, "cut off, or not an .npz file")
    try:
        with np.load(path) as file:
            arrays = dict(file)
    except Exception as error:  # from zipfile, zlib or NumPy
        raise ScanError(path, f"damaged ({error})") from None
    points = arrays.pop("points", None)
    if np.ndim(points) != 2 or points.shape[1] != 3 or points.dtype.kind not in "fiu":
        found = f"found {sorted(arrays)}" if points is None else f"its shape is {list(np.shape(points))}"
        raise ScanError(path, f"it needs an array 'points' of N rows of x, y, z; {found}")
    columns = {name: arrays[name] for name in ("labels", "intensity", "return_number", "returns") if name in arrays}
    for name, values in columns.items():
        what, kinds = ("integer", "iu") if name == "labels" else ("number", "fiu")
        if values.shape != (len(points),) or values.dtype.kind not in kinds:
            raise ScanError(path, f"{name!r} must hold one {what} a point; got {values.dtype}{list(values.shape)}")
    if (labels := columns.get("labels")) is not None:
        if int(labels.max(initial=0)) > np.iinfo(np.int32).max:
            raise ScanError(path, f"the label {labels.max()} is too large; mark unlabelled points with -1")
        columns["labels"] = np.maximum(labels.astype(np.int64), NO_CODE).astype(np.int32)
    scan = make_scan(path, "npz", points, **columns)
    scan.colour = _band(path, arrays, "colour" if "colour" in arrays else "color", points.shape)
    scan.infrared = _band(path, arrays, "infrared", (len(points),))
    return scan


def _band(path: Path, arrays: dict[str, np.ndarray], name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    if (values := arrays.get(name)) is None:
        return None
    if values.shape != shape or values.dtype.kind not in "fiu":
        raise ScanError(
            path, f"{name!r} must hold numbers of shape {list(shape)}; got {values.dtype}{list(values.shape)}"
        )
    return from_array(path, name, values)


def read_bin(path: Path, columns: int | None) -> Scan:
    """`columns` float32 values a point, with the classes of its `.label` if it has one."""
    data = path.read_bytes()
    widths = [width for width in ([columns] if columns else [4, 5]) if len(data) % (4 * width) == 0]
    if not widths:
        raise ScanError(path, f"cut off: {len(data)} bytes are not whole rows of {columns or '4 or 5'} float32 values")
    tables = [np.frombuffer(data, "<f4").reshape(-1, width) for width in widths]
    if not columns:
        tables = [table for table in tables if _looks_right(table)]
    if len(tables) > 1:  # among many NaN, too few values may be left to fail that test
        torn = [_torn_rows(table) for table in tables]
        tables = [table for table, count in zip(tables, torn, strict=True) if count == min(torn)]
    if len(tables) != 1:
        raise ScanError(
            path,
            "cut off, or neither clearly KITTI's 4 columns (remission from 0 to 1) nor nuScenes' 5 "
            "(a whole ring number); if it is whole, say which with columns=",
        )
    (table,) = tables
    labels_file = label_path(path)
    labels = {"labels": _read_labels(labels_file, path, len(table))} if labels_file else {}
    scan = make_scan(path, "bin", table[:, :3], intensity=table[:, 3], **labels)
    scan.columns = table.shape[1]
    return scan


def _read_labels(labels_file: Path, sweep: Path, count: int) -> np.ndarray:
    if not (labels := labels_file.read_bytes()):
        raise ScanError(labels_file, "the file is empty")
    if len(labels) != 4 * count:
        short = labels_file if len(labels) < 4 * count else sweep
        raise ScanError(short, f"cut off: {count} points in {sweep.name}, {len(labels) // 4} in {labels_file.name}")
    return np.frombuffer(labels, "<u2")[::2]  # the high half of each label is an instance's number


def sequence_folder(path: Path) -> Path | None:
    """The folder that holds `velodyne` and `labels`, if the sweep lies as SemanticKITTI's do."""
    for folder in (Path(os.path.abspath(path)).parent, path.resolve().parent):  # either may be a link
        if folder.name == "velodyne":
            return folder.parent
    return None


def label_path(path: Path) -> Path | None:
    """The labels of a `.bin`: beside it, or where SemanticKITTI keeps them."""
    places = [path.with_suffix(".label"), path.with_suffix(".LABEL")]
    if sequence := sequence_folder(path):
        places.append(sequence / "labels" / places[0].name)
    return next((place for place in places if path.suffix.lower() == ".bin" and place.exists()), None)


def _looks_right(table: np.ndarray) -> bool:
    """Read with the wrong width, the last column is a mix of coordinates, which fails these tests."""
    finite = np.isfinite(table)
    # A beam with no echo may have anything there.
    last = table[:, -1][finite[:, -1] & (finite[:, 0] | finite[:, 1] | finite[:, 2])]
    if table.shape[1] == 4:
        return not ((last < 0) | (last > 1)).any()
    return bool(((last >= 0) & (last < 256) & (last == np.round(last))).all())


def _torn_rows(table: np.ndarray) -> int:
    """How many have only a part of a point. Read with the wrong width, the NaN of one beam spill into two rows."""
    finite = np.isfinite(table)
    return int((finite[:, :3].any(1) & ~finite.all(1)).sum())
